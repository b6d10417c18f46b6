// The parts of Python's stable ABI that are used, declared here so that no headers are needed.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct object {
    intptr_t references;
    struct object *type;
} object;
typedef struct {
    const char *name;
    object *(*function)(object *, object *const *, intptr_t, object *);
    int flags;
    const char *doc;
} method_t;
#define FAST_CALL_WITH_KEYWORDS 0x82

extern object _Py_NoneStruct, PyBool_Type, PyLong_Type, PyFloat_Type, PyUnicode_Type, PyList_Type, PyTuple_Type;
int Py_IsInitialized(void), PyGILState_Ensure(void), Py_AddPendingCall(int (*)(void *), void *);
void *PyGILState_GetThisThreadState(void), PyGILState_Release(int), Py_IncRef(object *), Py_DecRef(object *);
void PyErr_Fetch(object **, object **, object **), PyErr_Restore(object *, object *, object *), PyErr_Clear(void);
void PyErr_NormalizeException(object **, object **, object **);
object *PyObject_Vectorcall(object *, object *const *, size_t, object *), *PyObject_Repr(object *);
object *PyObject_CallFunction(object *, const char *, ...), *PyCFunction_NewEx(method_t *, object *, object *);
object *PyTuple_GetItem(object *, intptr_t), *PyList_GetItem(object *, intptr_t);
object *PyBytes_FromStringAndSize(const void *, intptr_t);
intptr_t PyObject_Size(object *);
int PyList_Append(object *, object *), PyDict_Next(object *, intptr_t *, object **, object **);
const char *PyUnicode_AsUTF8AndSize(object *, intptr_t *);
long PyLong_AsLongAndOverflow(object *, int *);
double PyFloat_AsDouble(object *);
