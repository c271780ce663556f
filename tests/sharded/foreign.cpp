// Someone else's extension. It takes tensors straight from Python, round both of the subclass protocols.
#include <Python.h>

#include <ATen/core/TensorBase.h>

// From torch/csrc/autograd/python_variable.h, which would take a minute to compile.
struct PythonTensor {
  PyObject_HEAD
  c10::TensorImpl* impl;
};

static PyObject* first_element(PyObject*, PyObject* args) {
  PyObject* object;
  int way;
  if (!PyArg_ParseTuple(args, "Oi", &object, &way)) return nullptr;
  const at::TensorBase tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
      reinterpret_cast<PythonTensor*>(object)->impl));
  try {
    const void* data = way == 0   ? tensor.data_ptr<double>()
                       : way == 1 ? tensor.const_data_ptr<double>()
                       : way == 2 ? tensor.data_ptr()
                                  : tensor.const_data_ptr();
    if (!data) Py_RETURN_NONE;
    return PyFloat_FromDouble(*static_cast<const double*>(data));
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
    return nullptr;
  }
}

static PyMethodDef methods[] = {{"first_element", first_element, METH_VARARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "foreign", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_foreign() { return PyModule_Create(&definition); }
