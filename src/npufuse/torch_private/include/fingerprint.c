// A call's fingerprint: bytes that are equal only for calls with the same arguments, but for where tensors' data lie.
// It finds a call that has been lowered before, without describing its arguments in Python.
#include <string.h>

#include "python.h"

#define MAX_WORDS 192
#define INLINE_RANK 5  // A tensor with more axes keeps its sizes elsewhere.

// torch_private/fingerprints.py fills this in. Places count words.
struct {
    object *tensor, *parameter, *device, *singletons[3];  // Types.
    int64_t impl_place;                                   // In a tensor's Python object.
    int64_t layout_place, key_set_place, object_place;    // In a `TensorImpl`.
} npufuse_types;
#define types npufuse_types

typedef struct {
    int64_t rank, sizes[INLINE_RANK], strides[INLINE_RANK], offset, numel;
    uint64_t dtype_and_device : 40;
} layout_t;

typedef struct {
    object *tensors;
    int count;
    int64_t words[MAX_WORDS];
} print_t;

// These return 0 if the call can have no fingerprint.
static int put(print_t *print, const void *bytes, size_t size) {
    const size_t words = (size + 7) / 8;
    if (print->count + words > MAX_WORDS) return 0;
    if (words) print->words[print->count + words - 1] = 0;
    memcpy(print->words + print->count, bytes, size);
    return print->count += words, 1;
}

static int put_word(print_t *print, int64_t word) { return put(print, &word, sizeof word); }

static int put_tensor(print_t *print, object *tensor) {
    const int64_t *const impl = ((int64_t **)tensor)[types.impl_place];
    const layout_t *const layout = (const layout_t *)(impl + types.layout_place);
    const size_t size = 8 * layout->rank;
    return layout->rank <= INLINE_RANK && put_word(print, layout->dtype_and_device | layout->rank << 40) &&
           put_word(print, impl[types.key_set_place]) && put(print, layout->sizes, size) &&
           put(print, layout->strides, size) && !PyList_Append(print->tensors, tensor);
}

static int put_value(print_t *print, object *value) {
    object *const type = value->type;
    if (type == types.tensor || type == types.parameter) return put_word(print, 0) && put_tensor(print, value);
    if (!put_word(print, (intptr_t)type)) return 0;
    if (type == &PyLong_Type) {
        int overflows;
        return put_word(print, PyLong_AsLongAndOverflow(value, &overflows)) && !overflows;
    }
    if (type == &PyFloat_Type) return put(print, &(double){PyFloat_AsDouble(value)}, sizeof(double));
    if (type == &PyList_Type || type == &PyTuple_Type) {
        const intptr_t length = PyObject_Size(value);
        int fits = put_word(print, length);
        for (intptr_t at = 0; fits && at < length; at++)
            fits = put_value(print, (type == &PyList_Type ? PyList_GetItem : PyTuple_GetItem)(value, at));
        return fits;
    }
    if (type == &PyUnicode_Type) {
        intptr_t length;
        const char *const text = PyUnicode_AsUTF8AndSize(value, &length);
        return text && put_word(print, length) && put(print, text, length);
    }
    if (type == types.device) return put(print, value + 1, 2);  // Its type and index.
    int is_singleton = value == &_Py_NoneStruct || type == &PyBool_Type;
    for (int at = 0; at < 3; at++) is_singleton |= type == types.singletons[at];
    return is_singleton && put_word(print, (intptr_t)value);
}

// It takes a list to append the call's tensors to, the arguments, the keywords, and then objects that count by their
// identity. Returns bytes or None.
static object *fingerprint(object *self, object *const *args, intptr_t count, object *keywords) {
    print_t print;
    print.tensors = args[0], print.count = 0;
    int fits = put(&print, args + 3, 8 * (count - 3)) && put_value(&print, args[1]);
    object *name, *value;
    for (intptr_t at = 0; fits && PyDict_Next(args[2], &at, &name, &value);)
        fits = put_value(&print, name) && put_value(&print, value);
    if (fits) return PyBytes_FromStringAndSize(print.words, 8 * print.count);
    PyErr_Clear();
    return Py_IncRef(&_Py_NoneStruct), &_Py_NoneStruct;
}
