from tffs.cli import main

main()
