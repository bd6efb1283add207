/* A TensorFlow filesystem plugin that forwards every call to tffs/tensorflow/slots.py.
 *
 * TensorFlow's threads outlive the interpreter, and one that asks a finalising interpreter for the
 * GIL hangs or aborts the process. So each call passes a gate, which Python closes at exit.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "bridge.h"

TF_Code bridge_serve(Call *call); /* Defined in Python. */

static void (*set_status)(TF_Status *, TF_Code, const char *);
static const char *announced;
static atomic_bool closed;
static atomic_int in_flight;
static _Thread_local int depth; /* This thread's share of `in_flight`. */
static _Thread_local PyObject *interruption;

/* Parts of TensorFlow hold the GIL while they wait for a worker that reads a file. A wait for the
 * GIL cannot time out, so a worker first has a probe thread take it, and waits for that thread.
 * It gives up only if the process is idle meanwhile, since a busy holder will let go in the end. */
enum { MS = 1000000, DEADLOCK_SECONDS = 5, IDLE_CPU_PER_SECOND = 20 * MS, TRUSTED_FOR = MS };

static const char DEADLOCK[] =
    "TensorFlow holds Python's GIL while its own thread waits for this file, which tffs cannot serve "
    "without the GIL. Copy the files to a local disk first (tffs cp URL FOLDER); for TFLite, use "
    "that folder or TFLiteConverter.from_concrete_functions";

/* PyGILState_Check. Every CPython so far exports it, but it is outside the stable ABI, so it is
 * looked up at run time. Without it calls are still served, and only a deadlock goes undetected. */
static int (*check_gil)(void);

static pthread_mutex_t probe_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t probe_done = PTHREAD_COND_INITIALIZER;
static enum { NO_PROBE, PROBING, DEADLOCKED } probe_state;
static uint64_t probes_done;
static _Atomic int64_t gil_released_at; /* When a worker last did so; 0 if a holder called since. */

static int64_t nanoseconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * (int64_t)1000 * MS + now.tv_nsec;
}

static void *probe(void *unused) {
  PyGILState_Release(PyGILState_Ensure());
  pthread_mutex_lock(&probe_mutex);
  probe_state = NO_PROBE;
  probes_done++;
  pthread_cond_broadcast(&probe_done);
  pthread_mutex_unlock(&probe_mutex);
  in_flight--;
  return NULL;
}

/* Returns false if taking the GIL would never end. The caller has a share of `in_flight`. */
static bool gil_is_obtainable(void) {
  if (nanoseconds(CLOCK_MONOTONIC) - gil_released_at < TRUSTED_FOR) return true;
  if (syscall(SYS_gettid) == getpid()) return true; /* The main thread is no one's worker. */
  pthread_mutex_lock(&probe_mutex);
  pthread_t thread;
  if (probe_state == NO_PROBE && pthread_create(&thread, NULL, probe, NULL) == 0) {
    pthread_detach(thread);
    probe_state = PROBING;
    in_flight++;
  }
  uint64_t before = probes_done;
  for (int idle_seconds = 0; probes_done == before && probe_state == PROBING;) {
    int64_t cpu = nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    if (pthread_cond_timedwait(&probe_done, &probe_mutex, &deadline) != ETIMEDOUT) continue;
    bool is_idle = nanoseconds(CLOCK_PROCESS_CPUTIME_ID) - cpu < IDLE_CPU_PER_SECOND;
    idle_seconds = is_idle ? idle_seconds + 1 : 0;
    if (idle_seconds == DEADLOCK_SECONDS && probes_done == before) probe_state = DEADLOCKED;
  }
  bool is_obtainable = probe_state != DEADLOCKED;
  pthread_mutex_unlock(&probe_mutex);
  return is_obtainable;
}

static void forget_other_threads(void) {
  in_flight = depth;
  probe_state = NO_PROBE;
  pthread_mutex_init(&probe_mutex, NULL);
  pthread_cond_init(&probe_done, NULL);
}

bool bridge_bind(void) {
  if (set_status) return true;
  check_gil = dlsym(RTLD_DEFAULT, "PyGILState_Check");
  void *framework = dlopen("libtensorflow_framework.so.2", RTLD_LAZY | RTLD_NOLOAD);
  set_status = dlsym(framework ? framework : RTLD_DEFAULT, "TF_SetStatus");
  return set_status && pthread_atfork(NULL, NULL, forget_other_threads) == 0;
}

void bridge_announce(const char *scheme) { announced = scheme; }

void bridge_set_message(Call *call, TF_Code code, const char *message) {
  if (call->status) set_status(call->status, code, message);
  call->status = NULL;
}

bool bridge_set_entries(Call *call, char **names, int count) {
  char **entries = calloc(count + 1, sizeof *entries);
  int copied = 0;
  while (entries && copied < count && (entries[copied] = strdup(names[copied]))) copied++;
  if (!entries || copied < count) {
    while (copied) free(entries[--copied]);
    free(entries);
    return false;
  }
  *call->entries = entries;
  call->result = count;
  return true;
}

void bridge_raise_later(void *exception) { interruption = exception; }

int bridge_close(void) {
  closed = true;
  return in_flight;
}

/* TensorFlow turns an exception that is raised while it builds its own into a RuntimeError. */
static bool is_building_error(void) {
  PyObject *globals = PyEval_GetGlobals();
  PyObject *module = globals ? PyDict_GetItemString(globals, "__name__") : NULL;
  return module && PyUnicode_Check(module) &&
         PyUnicode_CompareWithASCIIString(module, "tensorflow.python.framework.errors_impl") == 0;
}

static int raise_interruption(void *unused) {
  if (depth || !interruption) return 0; /* `forward` asks again on its way out. */
  if (is_building_error()) {
    Py_AddPendingCall(raise_interruption, NULL);
    return 0;
  }
  PyErr_SetObject((PyObject *)Py_TYPE(interruption), interruption);
  interruption = NULL;
  return -1;
}

/* Returns the call's result, or -1 if it failed. */
static int64_t forward(Call *call) {
  TF_Code code = TF_CANCELLED;
  const char *message = "tffs cannot serve files while Python exits";
  in_flight++; /* Before the check, so that `bridge_close` misses no call. */
  bool is_open = !closed, holds_gil = is_open && (!check_gil || check_gil());
  if (is_open && !holds_gil && !gil_is_obtainable()) {
    code = TF_DEADLINE_EXCEEDED;
    message = DEADLOCK;
  } else if (is_open) {
    depth++;
    code = bridge_serve(call);
    depth--;
    gil_released_at = holds_gil ? 0 : nanoseconds(CLOCK_MONOTONIC);
    message = "the call into tffs was interrupted";
    if (interruption) Py_AddPendingCall(raise_interruption, NULL);
  }
  in_flight--;
  if (code == TF_OK) return call->result;
  bridge_set_message(call, code, message); /* Unless Python gave one. */
  return -1;
}

/* Each function below has the name of the Python function that it calls, after a prefix. */
#define FORWARD(...) forward(&(Call){.slot = __func__ + sizeof "to_" - 1, __VA_ARGS__})
#define ON_FILE(...) FORWARD(.file = (uintptr_t)file->plugin_file, __VA_ARGS__)
#define ON_URL(...) FORWARD(.url = url, .status = status, __VA_ARGS__)
#define URL const TF_Filesystem *fs, const char *url

static void to_drop_reader(TF_RandomAccessFile *file) { ON_FILE(); }

static int64_t to_read(const TF_RandomAccessFile *file, uint64_t offset, size_t n, char *buffer,
                       TF_Status *status) {
  int64_t count = ON_FILE(.offset = offset, .buffer = buffer, .size = n, .status = status);
  if (count >= 0 && (size_t)count < n) set_status(status, TF_OUT_OF_RANGE, "the file ends here");
  return count;
}

static void to_drop_writer(TF_WritableFile *file) { ON_FILE(); }

static void to_append(const TF_WritableFile *file, const char *data, size_t n, TF_Status *status) {
  Pending *pending = file->plugin_file;
  in_flight++;
  if (!closed && pending->size + n < pending->capacity) {
    memcpy(pending->data + pending->size, data, n);
    pending->size += n;
  } else {
    ON_FILE(.buffer = (char *)data, .size = n, .status = status);
  }
  in_flight--;
}

static int64_t to_tell(const TF_WritableFile *file, TF_Status *status) {
  return ON_FILE(.status = status);
}

static void to_flush(const TF_WritableFile *file, TF_Status *status) { ON_FILE(.status = status); }
static void to_sync(const TF_WritableFile *file, TF_Status *status) { ON_FILE(.status = status); }
static void to_close(const TF_WritableFile *file, TF_Status *status) { ON_FILE(.status = status); }

/* A region is the call that opened it, so its address and length need no Python. */
static const void *region_data(const TF_ReadOnlyMemoryRegion *region) {
  return ((Call *)region->plugin_memory_region)->buffer;
}

static uint64_t region_length(const TF_ReadOnlyMemoryRegion *region) {
  return ((Call *)region->plugin_memory_region)->size;
}

static void to_drop_region(TF_ReadOnlyMemoryRegion *region) {
  FORWARD(.file = ((Call *)region->plugin_memory_region)->result);
  free(region->plugin_memory_region);
}

static void new_region(URL, TF_ReadOnlyMemoryRegion *region, TF_Status *status) {
  Call *call = malloc(sizeof *call);
  if (!call) {
    set_status(status, TF_RESOURCE_EXHAUSTED, "out of memory");
    return;
  }
  *call = (Call){.slot = "new_region", .url = url, .status = status};
  if (forward(call) < 0) free(call);
  else region->plugin_memory_region = call;
}

static void to_new_random_access_file(URL, TF_RandomAccessFile *file, TF_Status *status) {
  file->plugin_file = (void *)(intptr_t)ON_URL();
}

static void to_new_writable_file(URL, TF_WritableFile *file, TF_Status *status) {
  file->plugin_file = (void *)(intptr_t)ON_URL();
}

static void to_new_appendable_file(URL, TF_WritableFile *file, TF_Status *status) {
  file->plugin_file = (void *)(intptr_t)ON_URL();
}

static void to_create_dir(URL, TF_Status *status) { ON_URL(); }
static void to_recursively_create_dir(URL, TF_Status *status) { ON_URL(); }
static void to_delete_file(URL, TF_Status *status) { ON_URL(); }
static void to_delete_dir(URL, TF_Status *status) { ON_URL(); }
static void to_rename_file(URL, const char *target, TF_Status *status) { ON_URL(.target = target); }
static void to_copy_file(URL, const char *target, TF_Status *status) { ON_URL(.target = target); }
static void to_path_exists(URL, TF_Status *status) { ON_URL(); }
static void to_stat(URL, TF_FileStatistics *out, TF_Status *status) { ON_URL(.statistics = out); }
static bool to_is_directory(URL, TF_Status *status) { return ON_URL() >= 0; }
static int64_t to_get_file_size(URL, TF_Status *status) { return ON_URL(); }
static int to_get_children(URL, char ***out, TF_Status *status) { return ON_URL(.entries = out); }

static int to_get_matching_paths(URL, char ***out, TF_Status *status) {
  return ON_URL(.entries = out);
}

/* tffs does not count what is left, so a failure reports the directory itself. */
static void to_delete_recursively(URL, uint64_t *files, uint64_t *dirs, TF_Status *status) {
  *files = 0;
  *dirs = ON_URL() < 0;
}

static void to_flush_caches(const TF_Filesystem *fs) { FORWARD(.url = fs->plugin_filesystem); }

/* Whole URLs go to Python. TensorFlow's default would strip the scheme and the bucket. */
static char *translate_name(URL) { return strdup(url); }

static void init(TF_Filesystem *fs, TF_Status *status) {
  if (asprintf((char **)&fs->plugin_filesystem, "%s://", announced) < 0) {
    fs->plugin_filesystem = NULL;
    set_status(status, TF_RESOURCE_EXHAUSTED, "out of memory");
  }
}

static void cleanup(TF_Filesystem *fs) { free(fs->plugin_filesystem); }

static void *copy_of(const void *source, size_t size) {
  void *copy = malloc(size);
  return copy ? memcpy(copy, source, size) : NULL;
}

#define NEW(type, ...) copy_of(&(type){__VA_ARGS__}, sizeof(type))

void TF_InitPlugin(TF_FilesystemPluginInfo *info) {
  info->plugin_memory_allocate = malloc;
  info->plugin_memory_free = free;
  if (!announced || !(info->ops = calloc(1, sizeof *info->ops))) return;
  info->num_schemes = 1;
  TF_FilesystemPluginOps *ops = info->ops;
  TF_SetFilesystemVersionMetadata(ops);
  ops->scheme = strdup(announced);
  ops->random_access_file_ops = NEW(TF_RandomAccessFileOps, to_drop_reader, to_read);
  ops->writable_file_ops =
      NEW(TF_WritableFileOps, to_drop_writer, to_append, to_tell, to_flush, to_sync, to_close);
  ops->read_only_memory_region_ops =
      NEW(TF_ReadOnlyMemoryRegionOps, to_drop_region, region_data, region_length);
  /* Leave none of TensorFlow's defaults in use. Its glob waits, with the GIL held, for threads that
   * need the GIL, and its recursive mkdir never ends if the root is missing. */
  ops->filesystem_ops = NEW(
      TF_FilesystemOps, .init = init, .cleanup = cleanup, .translate_name = translate_name,
      .new_random_access_file = to_new_random_access_file,
      .new_writable_file = to_new_writable_file, .new_appendable_file = to_new_appendable_file,
      .new_read_only_memory_region_from_file = new_region, .create_dir = to_create_dir,
      .recursively_create_dir = to_recursively_create_dir, .delete_file = to_delete_file,
      .delete_dir = to_delete_dir, .delete_recursively = to_delete_recursively,
      .rename_file = to_rename_file, .copy_file = to_copy_file, .path_exists = to_path_exists,
      .stat = to_stat, .is_directory = to_is_directory, .get_file_size = to_get_file_size,
      .get_children = to_get_children, .get_matching_paths = to_get_matching_paths,
      .flush_caches = to_flush_caches);
  /* Announce no slot past these, since TensorFlow's releases differ there. */
  ops->filesystem_ops_size = offsetof(TF_FilesystemOps, start_transaction);
}
