/* Making a Python object of each part of a buffer. Slicing in Python takes longer for each than
 * TensorFlow takes to load a string. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>

#include "loops.h"

int split_into_objects(const char *data, const int64_t *bounds, int64_t count, int as_text,
                       void **objects) {
  PyGILState_STATE state = PyGILState_Ensure();
  int64_t i = 0;
  for (; i < count; i++) {
    const char *start = data + bounds[i];
    Py_ssize_t size = (Py_ssize_t)(bounds[i + 1] - bounds[i]);
    PyObject *made = as_text ? PyUnicode_DecodeUTF8(start, size, "surrogateescape")
                             : PyBytes_FromStringAndSize(start, size);
    if (!made) {
      PyErr_Clear();
      break;
    }
    Py_XDECREF((PyObject *)objects[i]);
    objects[i] = made;
  }
  PyGILState_Release(state);
  return i == count;
}
