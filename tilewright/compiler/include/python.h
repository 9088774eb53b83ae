/* The few functions of CPython's stable ABI that repeat.c calls. Declared here, so that users need no Python headers. */
#pragma once
#include "vector.h"

typedef struct object object;
typedef __PTRDIFF_TYPE__ length;
typedef struct {
  const char *name;
  object *(*function)(object *self, object *const *args, length count);
  int flags;
  const char *doc;
} method;
#define METH_FASTCALL 0x80

extern object PyLong_Type, PyFloat_Type, PyBool_Type, PyUnicode_Type, PyTuple_Type, _Py_NoneStruct, _Py_TrueStruct;
#define NONE (&_Py_NoneStruct)
#define TRUE (&_Py_TrueStruct)

void Py_IncRef(object *), Py_DecRef(object *), PyErr_Clear(void);
object *PyErr_Occurred(void), *Py_BuildValue(const char *, ...);
object *PyCFunction_NewEx(method *, object *self, object *module);
object *PyObject_Type(object *), *PyObject_GetAttr(object *, object *name);
object *PyObject_CallMethodObjArgs(object *, object *name, ...);
int PyType_IsSubtype(object *, object *);
long long PyLong_AsLongLongAndOverflow(object *, int *overflow);
double PyFloat_AsDouble(object *);
object *PyUnicode_InternFromString(const char *), *PyBytes_FromStringAndSize(const char *, length);
const char *PyUnicode_AsUTF8AndSize(object *, length *), *PyBytes_AsString(object *);
length PyTuple_Size(object *), PyDict_Size(object *);
object *PyTuple_GetItem(object *, length), *PyDict_GetItem(object *, object *), *PyList_New(length);
int PyList_SetItem(object *, length, object *), PyDict_Next(object *, length *at, object **key, object **value);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);
