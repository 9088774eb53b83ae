/* Runs a planned function: makes a key of its arguments, finds their plan, allocates, and takes the steps.
   executor.py plans when there is no plan, and binding.py says what a plan holds. Failures set a Python error. */
#include <stdlib.h>
#include <string.h>

#include "python.h"
#include "support.h"

#define ALIGNMENT 16
/* A tensor without storage answers with its offset from address 0. Memory is seldom mapped this low. */
#define SUSPECT_ADDRESSES (1LL << 40)
#define SHORTEST_VARYING 64

object *PyLong_FromLongLong(long long);

enum world { TENSOR_TYPE, DLPACK, SETTINGS, THREADS, DETERMINISTIC, TF32_FLAGS, CHECK_TENSOR, WORLD_SIZE };
enum planner { PLANS, MAKE_PLAN, SCALAR_POSITIONS, VARYING_POSITIONS };
enum plan { ALLOCATIONS, STEPS, RESULTS };
enum tag { TENSOR, INT, FLOAT, INT_SCALAR, FLOAT_SCALAR, TEXT, LONG_INT, SEQUENCE, IDENTITY };

/* A tensor, its address and its span in bytes; or a scalar and its bits. */
typedef struct { object *object; i64 word, bytes, is_length; } value;

/* The two arrays start on the stack. */
typedef struct {
  i64 *key, key_length, key_room, few_words[128];
  value *values, few_values[32];
  i64 value_count, value_room, is_off_cpu;
} call;

/* Then come the patches, the pairs and a packed launch. A patch is two numbers: a word of the launch, and the value
   to add to it. A pair names two values, and clears the launch's `disjoint` if they overlap. */
typedef struct { i64 launch_words, patches, pairs, rest[]; } native_step;

static object *world[WORLD_SIZE], *current;
static const dlpack_exchange *dlpack;
static i32 (*run_grid)(const launch *);

static int grow(void **array, i64 *room, i64 size, void *on_stack) {
  void *larger = malloc(*room * 4 * size);
  if (!larger) return PyErr_NoMemory() != NULL;
  memcpy(larger, *array, *room * size);
  if (*array != on_stack) free(*array);
  *array = larger, *room *= 4;
  return 1;
}

static int note(call *call, i64 word) {
  if (call->key_length == call->key_room && !grow((void **)&call->key, &call->key_room, sizeof word, call->few_words)) return 0;
  call->key[call->key_length++] = word;
  return 1;
}

static int keep(call *call, object *kept, i64 word, i64 bytes) {
  if (call->value_count == call->value_room && !grow((void **)&call->values, &call->value_room, sizeof(value), call->few_values)) return 0;
  Py_IncRef(kept);
  call->values[call->value_count++] = (value){kept, word, bytes};
  return 1;
}

static int succeeded(object *returned) {
  Py_DecRef(returned);
  return returned != NULL;
}

static int note_answer(call *call, enum world question) {
  object *answer = PyObject_CallNoArgs(world[question]);
  int fits = answer && note(call, PyLong_AsLongLong(answer));
  return fits & succeeded(answer);
}

static int is_sound(object *tensor) {
  return succeeded(PyObject_CallFunctionObjArgs(world[CHECK_TENSOR], tensor, NULL));
}

static int keep_number(call *call, i64 number) {
  object *kept = PyLong_FromLongLong(number);
  int fits = kept && keep(call, kept, number, 0);
  return fits & succeeded(kept);
}

/* The key holds the bound that `Length` of spec.py computes too, and which earlier tensor is exactly as long. */
static int note_length(call *call, i64 exact, i64 elements) {
  i64 step = 1, same = 0;
  while (step * (step < 1024 ? 64 : 512) <= exact) step *= 2;
  while (same < call->value_count && !(call->values[same].is_length && call->values[same].word == exact)) same++;
  if (!note(call, exact | (step - 1)) || !note(call, same) || !keep_number(call, exact)) return 0;
  call->values[call->value_count - 1].is_length = 1;
  return keep_number(call, elements);
}

static int note_tensor(call *call, object *tensor, int may_vary) {
  dlpack_tensor seen;
  if (dlpack->describe(tensor, &seen)) {
    /* Python may have better words for it. */
    object *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (is_sound(tensor)) PyErr_Restore(type, error, traceback);
    else Py_DecRef(type), Py_DecRef(error), Py_DecRef(traceback);
    return 0;
  }
  i64 address = (i64)seen.data + seen.byte_offset, last = 0, elements = 1;
  int fits = note(call, TENSOR | seen.dims << 8 | seen.type_code << 16 | (i64)seen.bits << 24 | (i64)seen.lanes << 32) &&
             note(call, (i64)seen.device_type << 48 | (i64)seen.device_number << 1 | (address % ALIGNMENT == 0));
  int varies = may_vary && seen.dims && seen.shape[0] >= SHORTEST_VARYING;
  for (i32 dim = 0; fits && dim < seen.dims; dim++) {
    fits = note(call, varies && dim == 0 ? -1 : seen.shape[dim]) && note(call, seen.strides[dim]);
    last += (seen.shape[dim] - 1) * seen.strides[dim];
    elements *= seen.shape[dim];
  }
  call->is_off_cpu |= seen.device_type != DLPACK_CPU;
  return fits && (!elements || address >= SUSPECT_ADDRESSES || is_sound(tensor)) &&
         keep(call, tensor, address, elements ? (last + 1) * seen.bits * seen.lanes / 8 : 0) &&
         (!varies || note_length(call, seen.shape[0], elements));
}

static int note_text(call *call, enum tag tag, object *value) {
  length size;
  const char *text = PyUnicode_AsUTF8AndSize(value, &size);
  int fits = text && note(call, tag | size << 8);
  for (length at = 0; fits && at < size; at += 8) {
    i64 word = 0;
    memcpy(&word, text + at, size - at < 8 ? size - at : 8);
    fits = note(call, word);
  }
  return fits;
}

static int note_argument(call *call, object *argument, int is_scalar, int may_vary) {
  object *type = argument->type;
  if (type == &PyLong_Type && is_scalar) {
    i64 number = PyLong_AsLongLong(argument);
    return !PyErr_Occurred() && note(call, INT_SCALAR) && keep(call, argument, number, 0);
  }
  if (type == &PyLong_Type) {
    int overflows;
    i64 number = PyLong_AsLongLongAndOverflow(argument, &overflows);
    if (!overflows) return note(call, INT) && note(call, number);
    object *digits = PyObject_Str(argument);
    int fits = digits && note_text(call, LONG_INT, digits);
    return fits & succeeded(digits);
  }
  if (type == &PyFloat_Type) {
    i64 bits = bitcast_f64(PyFloat_AsDouble(argument));
    return is_scalar ? note(call, FLOAT_SCALAR) && keep(call, argument, bits, 0) : note(call, FLOAT) && note(call, bits);
  }
  if (type == &PyUnicode_Type) return note_text(call, TEXT, argument);
  if (argument != NONE && PyType_IsSubtype(type, world[TENSOR_TYPE])) return note_tensor(call, argument, may_vary);
  if (argument != NONE && (PyType_IsSubtype(type, &PyList_Type) || PyType_IsSubtype(type, &PyTuple_Type))) {
    object *items = PySequence_Tuple(argument);
    int fits = items && note(call, SEQUENCE | PyTuple_Size(items) << 8) && note(call, (i64)type);
    for (length i = 0; fits && i < PyTuple_Size(items); i++) fits = note_argument(call, PyTuple_GetItem(items, i), is_scalar, may_vary);
    return fits & succeeded(items);
  }
  return note(call, IDENTITY) && note(call, (i64)argument);
}

static object *tuple_of(object *const *first, length count, length stride) {
  object *tuple = PyTuple_New(count);
  for (length i = 0; tuple && i < count; i++) Py_IncRef(first[i * stride]), PyTuple_SetItem(tuple, i, first[i * stride]);
  return tuple;
}

static object *find_plan(call *call, object *planner, object *const *arguments, length count) {
  u64 scalars = PyLong_AsLongLong(PyTuple_GetItem(planner, SCALAR_POSITIONS));
  u64 varying = PyLong_AsLongLong(PyTuple_GetItem(planner, VARYING_POSITIONS));
  int fits = 1;
  for (length i = 0; fits && i < count; i++, scalars >>= 1, varying >>= 1) fits = note_argument(call, arguments[i], scalars & 1, varying & 1);
  if (!fits) return NULL;
  object *settings = PyDict_GetItem(world[SETTINGS], current), *plan = NULL;
  Py_IncRef(settings);
  int has_gpu_tiles = call->is_off_cpu || PyTuple_GetItem(settings, 0) != NONE;
  fits = note(call, (i64)settings) && note_answer(call, THREADS) && note_answer(call, DETERMINISTIC) &&
         (!has_gpu_tiles || note_answer(call, TF32_FLAGS));
  object *key = fits ? PyBytes_FromStringAndSize((const char *)call->key, call->key_length * sizeof(i64)) : NULL;
  if (key && (plan = PyDict_GetItem(PyTuple_GetItem(planner, PLANS), key))) Py_IncRef(plan);
  else if (key) {
    object *given = tuple_of(arguments, count, 1);
    if (given) plan = PyObject_CallFunctionObjArgs(PyTuple_GetItem(planner, MAKE_PLAN), key, settings, given, NULL);
    Py_DecRef(given);
  }
  Py_DecRef(key), Py_DecRef(settings);
  return plan;
}

static int allocate(call *call, object *allocation) {
  dlpack_tensor seen;
  object *make = PyTuple_GetItem(allocation, 0), *given = PyTuple_GetItem(allocation, 1);
  object *tensor = given->type == &PyTuple_Type ? PyObject_CallObject(make, given)
                                                : PyObject_CallFunctionObjArgs(make, call->values[PyLong_AsLongLong(given)].object, NULL);
  int fits = tensor && !dlpack->describe(tensor, &seen) && keep(call, tensor, (i64)seen.data + seen.byte_offset, 0);
  return fits & succeeded(tensor);
}

static int take_native_step(const call *call, object *step) {
  const native_step *native = (const void *)PyBytes_AsString(PyTuple_GetItem(step, 0));
  const i64 *patches = native->rest, *pairs = patches + 2 * native->patches, *packed = pairs + 2 * native->pairs;
  i64 words[native->launch_words];
  memcpy(words, packed, sizeof words);
  for (const i64 *patch = patches; patch < pairs; patch += 2) words[patch[0]] += call->values[patch[1]].word;
  for (const i64 *pair = pairs; pair < packed; pair += 2) {
    const value *one = &call->values[pair[0]], *other = &call->values[pair[1]];
    if (one->word < other->word + other->bytes && other->word < one->word + one->bytes) ((launch *)words)->disjoint = 0;
  }
  void *thread = PyEval_SaveThread();
  i32 failure = run_grid((launch *)words);
  PyEval_RestoreThread(thread);
  return !failure || succeeded(PyObject_CallMethod(PyTuple_GetItem(step, 1), "fail", "i", failure));
}

static int take_steps(const call *call, object *steps) {
  object *values = NULL;
  int fits = 1;
  for (length i = 0; fits && i < PyTuple_Size(steps); i++) {
    object *step = PyTuple_GetItem(steps, i);
    if (PyType_IsSubtype(step->type, &PyTuple_Type)) {
      fits = take_native_step(call, step);
      continue;
    }
    if (!values) values = tuple_of(&call->values->object, call->value_count, sizeof(value) / sizeof(object *));
    fits = values && succeeded(PyObject_CallFunctionObjArgs(step, values, NULL));
  }
  Py_DecRef(values);
  return fits;
}

static object *results(const call *call, object *numbers) {
  if (numbers == NONE || numbers->type == &PyLong_Type) {
    object *result = numbers == NONE ? NONE : call->values[PyLong_AsLongLong(numbers)].object;
    Py_IncRef(result);
    return result;
  }
  object *tuple = PyTuple_New(PyTuple_Size(numbers));
  for (length i = 0; tuple && i < PyTuple_Size(numbers); i++) PyTuple_SetItem(tuple, i, results(call, PyTuple_GetItem(numbers, i)));
  return tuple;
}

static object *execute(object *planner, object *const *arguments, length count) {
  call call;
  call.key = call.few_words, call.key_room = sizeof call.few_words / sizeof(i64);
  call.values = call.few_values, call.value_room = sizeof call.few_values / sizeof(value);
  call.key_length = call.value_count = call.is_off_cpu = 0;
  object *plan = find_plan(&call, planner, arguments, count), *returned = NULL;
  if (plan) {
    object *allocations = PyTuple_GetItem(plan, ALLOCATIONS);
    int fits = 1;
    for (length i = 0; fits && i < PyTuple_Size(allocations); i++) fits = allocate(&call, PyTuple_GetItem(allocations, i));
    if (fits && take_steps(&call, PyTuple_GetItem(plan, STEPS))) returned = results(&call, PyTuple_GetItem(plan, RESULTS));
  }
  Py_DecRef(plan);
  for (i64 i = 0; i < call.value_count; i++) Py_DecRef(call.values[i].object);
  if (call.key != call.few_words) free(call.key);
  if (call.values != call.few_values) free(call.values);
  return returned;
}

static object *make_function(object *self, object *const *planner, length count) {
  static method definition = {"execute", execute, METH_FASTCALL};
  return PyCFunction_NewEx(&definition, planner[0], NULL);
}

/* Returns the function that makes each planner's `execute`. */
object *start_executor(object *given, void *grid_runner) {
  static method definition = {"make_function", make_function, METH_FASTCALL};
  for (int i = 0; i < WORLD_SIZE; i++) Py_IncRef(world[i] = PyTuple_GetItem(given, i));
  current = PyUnicode_InternFromString("current");
  run_grid = grid_runner;
  dlpack = PyCapsule_GetPointer(world[DLPACK], "dlpack_exchange_api");
  return dlpack ? PyCFunction_NewEx(&definition, NULL, NULL) : NULL;
}
