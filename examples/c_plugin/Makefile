PYTHON ?= python
CFLAGS ?= -O2 -Wall
INCLUDE = $(shell $(PYTHON) -c "import tffs.native; print(tffs.native.get_include())")

libdisk.so: disk.c
	$(CC) $(CFLAGS) -shared -fPIC -I"$(INCLUDE)" $< -o $@
