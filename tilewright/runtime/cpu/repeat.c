/* Repeats a launch of a kind that Python has made before. Whatever is new or unusual goes back to Python. */
#include <string.h>

#include "python.h"
#include "support.h"

#define MOST_WORDS 1024
#define MOST_SLOTS 256
#define SUSPECT_ADDRESSES (1LL << 40)

enum tag { ONE, NARROW, WIDE, FLOAT, BOOL, TENSOR, TEXT, TUPLE, IDENTITY };

/* `key` tells apart all that Python does, and more. An object that it names by address is listed in `named`, to be
   kept alive for as long as the key is. */
typedef struct {
  i64 key[MOST_WORDS], slots[MOST_SLOTS];
  object *named[MOST_WORDS], *tensors[MOST_SLOTS];
  u8 is_float[MOST_SLOTS];
  i32 words, slot_count, named_count;
} call;

/* As repeats.py packs it. `codes` has a letter for each slot: 'd' for a float, 'Q' for a pointer, and 'x' for a
   pointer whose memory should be its own. */
typedef struct {
  i32 (*run_grid)(const launch *);
  program_function *program;
  i64 arena_bytes, needs_disjoint;
  char codes[];
} recipe;

static object *tensor_type, *parameter_type, *dtype, *is_cpu, *data_ptr, *untyped_storage, *nbytes, *numel;

static object *type_of(object *value) {
  object *type = PyObject_Type(value);
  Py_DecRef(type);
  return type;
}

/* -1 if the method fails. */
static i64 ask(object *owner, object *name) {
  int overflow;
  object *answer = PyObject_CallMethodObjArgs(owner, name, NULL);
  i64 number = answer ? PyLong_AsLongLongAndOverflow(answer, &overflow) : -1;
  Py_DecRef(answer);
  return number;
}

static int find_storage(object *tensor, i64 *start, i64 *stop) {
  object *storage = PyObject_CallMethodObjArgs(tensor, untyped_storage, NULL);
  if (!storage) return 0;
  *start = ask(storage, data_ptr);
  *stop = *start < 0 ? -1 : *start + ask(storage, nbytes);
  Py_DecRef(storage);
  return *start >= 0 && *stop >= *start;
}

static int note(call *call, enum tag tag, i64 word) {
  if (call->words + 2 > MOST_WORDS) return 0;
  call->key[call->words++] = tag;
  call->key[call->words++] = word;
  return 1;
}

static int note_object(call *call, enum tag tag, object *value) {
  return note(call, tag, (i64)value) && (call->named[call->named_count++] = value);
}

static int pass(call *call, i64 bits, int is_float) {
  if (call->slot_count == MOST_SLOTS) return 0;
  call->tensors[call->slot_count] = NULL;
  call->is_float[call->slot_count] = is_float;
  call->slots[call->slot_count++] = bits;
  return 1;
}

static int walk_tensor(call *call, object *tensor) {
  object *on_cpu = PyObject_GetAttr(tensor, is_cpu);
  Py_DecRef(on_cpu);
  object *type = on_cpu == TRUE ? PyObject_GetAttr(tensor, dtype) : NULL;
  Py_DecRef(type);
  i64 address = type ? ask(tensor, data_ptr) : -1, start, stop;
  if (address < 0) return 0;
  /* A tensor without storage answers with its offset from address 0. */
  if (address < SUSPECT_ADDRESSES && !(find_storage(tensor, &start, &stop) && (start || !ask(tensor, numel)))) return 0;
  return note_object(call, TENSOR, type) && pass(call, address, 0) && (call->tensors[call->slot_count - 1] = tensor);
}

static int walk_text(call *call, object *value) {
  length size;
  const char *text = PyUnicode_AsUTF8AndSize(value, &size);
  if (!text || !note(call, TEXT, size) || call->words + size / 8 >= MOST_WORDS) return 0;
  call->key[call->words + size / 8] = 0;
  memcpy(call->key + call->words, text, size);
  call->words += size / 8 + 1;
  return 1;
}

static int walk(call *call, object *value, int is_constant) {
  object *type = type_of(value);
  if (type == &PyLong_Type) {
    int overflow;
    i64 number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) return 0;
    if (is_constant) return note(call, WIDE, number);
    return note(call, number == 1 ? ONE : number == (i32)number ? NARROW : WIDE, 0) && pass(call, number, 0);
  }
  if (type == tensor_type || type == parameter_type) return !is_constant && walk_tensor(call, value);
  if (type == &PyFloat_Type) {
    i64 bits = bitcast_f64(PyFloat_AsDouble(value));
    return is_constant ? note(call, FLOAT, bits) : note(call, FLOAT, 0) && pass(call, bits, 1);
  }
  if (type == &PyBool_Type)
    return is_constant ? note(call, BOOL, value == TRUE) : note(call, BOOL, 0) && pass(call, value == TRUE, 0);
  if (type == &PyUnicode_Type) return walk_text(call, value);
  if (value != NONE && PyType_IsSubtype(type, &PyTuple_Type)) {
    length size = PyTuple_Size(value);
    int fits = note_object(call, TUPLE, type) && note(call, TUPLE, size);
    for (length i = 0; fits && i < size; i++) fits = walk(call, PyTuple_GetItem(value, i), is_constant);
    return fits;
  }
  return (is_constant || value == NONE) && note_object(call, IDENTITY, value);
}

/* Each parameter is (name, whether it is a constant, its default if it has one). */
static int walk_arguments(call *call, object *parameters, object *args, object *keywords) {
  length given = PyTuple_Size(args), count = PyTuple_Size(parameters), at = 0;
  int fits = given <= count && note(call, TUPLE, given);
  for (object *name, *value; fits && PyDict_Next(keywords, &at, &name, &value);) fits = walk_text(call, name);
  for (length i = 0; fits && i < count; i++) {
    object *parameter = PyTuple_GetItem(parameters, i);
    object *value = i < given ? PyTuple_GetItem(args, i) : PyDict_GetItem(keywords, PyTuple_GetItem(parameter, 0));
    if (!value && PyTuple_Size(parameter) > 2) value = PyTuple_GetItem(parameter, 2);
    fits = value && walk(call, value, PyTuple_GetItem(parameter, 1) == TRUE);
  }
  return fits;
}

static int read_grid(object *grid, i64 *sizes) {
  length axes = type_of(grid) == &PyTuple_Type ? PyTuple_Size(grid) : 0;
  for (int axis = 0, overflow; axis < 3; axis++) {
    object *size = axis < axes ? PyTuple_GetItem(grid, axis) : NULL;
    sizes[axis] = !size ? 1 : type_of(size) == &PyLong_Type ? PyLong_AsLongLongAndOverflow(size, &overflow) : 0;
    if (sizes[axis] < 1 || sizes[axis] > (axis ? 65535 : 2147483647)) return 0;
  }
  return axes >= 1 && axes <= 3;
}

/* By address, since two storages may share memory. -1 if one cannot be read. */
static i64 are_disjoint(const call *call, const char *codes) {
  i64 starts[MOST_SLOTS], stops[MOST_SLOTS];
  for (i32 i = 0; i < call->slot_count; i++) {
    if (codes[i] != 'Q' && codes[i] != 'x') continue;
    if (!call->tensors[i]) return 0;
    if (!find_storage(call->tensors[i], &starts[i], &stops[i])) return -1;
    for (i32 j = 0; j < i; j++)
      if (call->tensors[j] && (codes[i] == 'x' || codes[j] == 'x') && starts[i] < stops[j] && starts[j] < stops[i]) return 0;
  }
  return 1;
}

/* Python will meet any error again, and word it. An interruption would not come twice. */
static object *give_back(void) {
  extern object *PyExc_Exception;
  extern int PyErr_ExceptionMatches(object *);
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
  PyErr_Clear();
  return Py_BuildValue("");
}

/* (parameters, known, grid, args, keywords, threads). Gives True after a run, (kernel, failure) after a failed one,
   [key, named...] for a launch that `known` lacks, and None for one that it can never hold. */
static object *repeat(object *self, object *const *given, length count) {
  call call;
  struct { launch launch; i64 slots[MOST_SLOTS]; } packed;
  call.words = call.slot_count = call.named_count = 0;
  if (!read_grid(given[2], packed.launch.grid) || !walk_arguments(&call, given[0], given[3], given[4])) return give_back();

  object *key = PyBytes_FromStringAndSize((const char *)call.key, call.words * sizeof(i64));
  object *entry = key ? PyDict_GetItem(given[1], key) : NULL, *lesson = key && !entry ? PyList_New(1 + call.named_count) : NULL;
  if (lesson) {
    PyList_SetItem(lesson, 0, key);
    for (i32 i = 0; i < call.named_count; i++) Py_IncRef(call.named[i]), PyList_SetItem(lesson, 1 + i, call.named[i]);
    return lesson;
  }
  Py_DecRef(key);
  if (!entry) return NULL;

  /* Another thread may empty `known` from here on. */
  Py_IncRef(entry);
  const recipe *recipe = (const void *)PyBytes_AsString(PyTuple_GetItem(entry, 0));
  for (i32 i = 0; i < call.slot_count; i++)
    packed.slots[i] = recipe->codes[i] == 'd' && !call.is_float[i] ? bitcast_f64(call.slots[i]) : call.slots[i];
  int overflow;
  packed.launch.program = recipe->program;
  packed.launch.arena_bytes = recipe->arena_bytes;
  packed.launch.threads = PyLong_AsLongLongAndOverflow(given[5], &overflow);
  packed.launch.disjoint = recipe->needs_disjoint ? are_disjoint(&call, recipe->codes) : 0;
  object *outcome;
  if (packed.launch.disjoint < 0) outcome = give_back();
  else {
    void *thread = PyEval_SaveThread();
    i32 failure = recipe->run_grid(&packed.launch);
    PyEval_RestoreThread(thread);
    outcome = failure ? Py_BuildValue("(Oi)", PyTuple_GetItem(entry, 1), failure) : Py_BuildValue("O", TRUE);
  }
  Py_DecRef(entry);
  return outcome;
}

object *make_repeat(object *tensor, object *parameter) {
  static method definition = {"repeat", repeat, METH_FASTCALL};
  tensor_type = tensor, parameter_type = parameter;
#define INTERN(name) name = PyUnicode_InternFromString(#name);
  INTERN(dtype) INTERN(is_cpu) INTERN(data_ptr) INTERN(untyped_storage) INTERN(nbytes) INTERN(numel)
  return PyCFunction_NewEx(&definition, NULL, NULL);
}
