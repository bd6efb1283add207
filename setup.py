from setuptools import setup

setup(
    cffi_modules=[
        "csrc/build_loops.py:ffibuilder",
        "csrc/build_native.py:host",
        "csrc/build_native.py:bridge",
    ]
)
