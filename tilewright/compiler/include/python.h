/* What the executor uses of CPython's stable ABI and of DLPack. Declared here, so that users need no headers. */
#pragma once
#include "vector.h"

typedef struct object { __PTRDIFF_TYPE__ references; struct object *type; } object;
typedef __PTRDIFF_TYPE__ length;
typedef struct {
  const char *name;
  object *(*function)(object *self, object *const *args, length count);
  int flags;
  const char *doc;
} method;
#define METH_FASTCALL 0x80

extern object PyLong_Type, PyFloat_Type, PyUnicode_Type, PyTuple_Type, PyList_Type, _Py_NoneStruct;
#define NONE (&_Py_NoneStruct)

void Py_IncRef(object *), Py_DecRef(object *);
object *PyErr_Occurred(void), *PyErr_NoMemory(void);
void PyErr_Fetch(object **, object **, object **), PyErr_Restore(object *, object *, object *);
object *PyCFunction_NewEx(method *, object *self, object *module);
object *PyObject_CallNoArgs(object *), *PyObject_CallObject(object *, object *args);
object *PyObject_CallFunctionObjArgs(object *, ...), *PyObject_CallMethod(object *, const char *, const char *, ...);
object *PyObject_Str(object *), *PySequence_Tuple(object *);
int PyType_IsSubtype(object *, object *);
long long PyLong_AsLongLong(object *), PyLong_AsLongLongAndOverflow(object *, int *overflow);
double PyFloat_AsDouble(object *);
object *PyUnicode_InternFromString(const char *), *PyBytes_FromStringAndSize(const char *, length);
const char *PyUnicode_AsUTF8AndSize(object *, length *), *PyBytes_AsString(object *);
object *PyTuple_New(length), *PyTuple_GetItem(object *, length), *PyDict_GetItem(object *, object *);
length PyTuple_Size(object *);
int PyTuple_SetItem(object *, length, object *);
void *PyCapsule_GetPointer(object *, const char *name);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);

#define DLPACK_CPU 1
typedef struct {
  char *data;
  i32 device_type, device_number, dims;
  u8 type_code, bits;
  u16 lanes;
  i64 *shape, *strides;
  u64 byte_offset;
} dlpack_tensor;

typedef struct {
  u32 major, minor;
  void *older, *allocate, *export_tensor, *import_tensor;
  /* Borrows the sizes and strides of a tensor. Returns 0, or sets a Python error. */
  int (*describe)(object *, dlpack_tensor *);
} dlpack_exchange;
