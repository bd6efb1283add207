/* The part of TensorFlow's C API that filesystem plugins call.
 *
 * Each name starts with `Tf_` where TensorFlow's has `TF_`, so both can live in one process.
 * tffs/native/loader.py points a plugin's imports here.
 */
#define _GNU_SOURCE
#include "host.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

TF_Status *Tf_NewStatus(void) { return calloc(1, sizeof(TF_Status)); }

void Tf_DeleteStatus(TF_Status *status) {
  if (status) free(status->message);
  free(status);
}

void Tf_SetStatus(TF_Status *status, TF_Code code, const char *message) {
  char *old = status->message; /* `message` may be this very string. */
  status->code = code;
  status->message = code != TF_OK && message ? strdup(message) : NULL;
  free(old);
}

/* TensorFlow's choices. */
static TF_Code code_for_errno(int number) {
  switch (number) {
    case 0:
      return TF_OK;
    case EINVAL: case ENAMETOOLONG: case E2BIG: case EFAULT: case EILSEQ: case ESPIPE:
    case EDESTADDRREQ: case EDOM: case ENOPROTOOPT: case ENOSTR: case ENOTSOCK: case ENOTTY:
    case EPROTOTYPE:
      return TF_INVALID_ARGUMENT;
    case ETIMEDOUT: case ETIME:
      return TF_DEADLINE_EXCEEDED;
    case ENOENT: case ENODEV: case ENXIO: case ESRCH:
      return TF_NOT_FOUND;
    case EEXIST: case EALREADY: case EADDRNOTAVAIL:
      return TF_ALREADY_EXISTS;
    case EPERM: case EACCES: case EROFS:
      return TF_PERMISSION_DENIED;
    case ENOTEMPTY: case EISDIR: case ENOTDIR: case EBADF: case EBUSY: case ENOTCONN: case EPIPE:
    case ETXTBSY: case EADDRINUSE: case ECHILD: case EISCONN: case ENOTBLK: case ESHUTDOWN:
      return TF_FAILED_PRECONDITION;
    case ENOSPC: case EDQUOT: case EMFILE: case EMLINK: case ENFILE: case ENOBUFS: case ENOMEM:
    case ENODATA: case ENOSR: case EUSERS:
      return TF_RESOURCE_EXHAUSTED;
    case EFBIG: case EOVERFLOW: case ERANGE:
      return TF_OUT_OF_RANGE;
    case ENOSYS: case ENOTSUP: case EXDEV: case EAFNOSUPPORT: case EPFNOSUPPORT:
    case EPROTONOSUPPORT: case ESOCKTNOSUPPORT:
      return TF_UNIMPLEMENTED;
    case EAGAIN: case ECONNREFUSED: case ECONNABORTED: case ECONNRESET: case EINTR: case EHOSTDOWN:
    case EHOSTUNREACH: case ENETDOWN: case ENETRESET: case ENETUNREACH: case ENOLCK: case ENOLINK:
#ifdef ENONET
    case ENONET:
#endif
      return TF_UNAVAILABLE;
    case EDEADLK: case ESTALE:
      return TF_ABORTED;
    case ECANCELED:
      return TF_CANCELLED;
    default:
      return TF_UNKNOWN;
  }
}

void Tf_SetStatusFromIOError(TF_Status *status, int number, const char *context) {
  char message[4400];
  errno = number;
  snprintf(message, sizeof message, "%.4096s; %m", context ? context : "");
  Tf_SetStatus(status, code_for_errno(number), message);
}

TF_Code Tf_GetCode(const TF_Status *status) { return status->code; }

const char *Tf_Message(const TF_Status *status) { return status->message ? status->message : ""; }

/* Levels are info, warning, error and fatal. The caller does not expect a fatal log to return. */
void Tf_Log(int level, const char *format, ...) {
  if (level < 1) return;
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  fputc('\n', stderr);
  if (level == 3) abort();
}

void Tf_VLog(int level, const char *format, ...) { (void)level, (void)format; }

uint64_t Tf_NowNanos(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

uint64_t Tf_NowMicros(void) { return Tf_NowNanos() / 1000; }

uint64_t Tf_NowSeconds(void) { return Tf_NowNanos() / 1000000000; }

/* Creates the file, for this user alone. Callers do not expect NULL, so a failure gives the empty
 * name, which they then fail to open. */
char *Tf_GetTempFileName(const char *extension) {
  const char *directory = getenv("TMPDIR");
  char *name;
  if (!directory || !*directory) directory = "/tmp";
  if (asprintf(&name, "%s/tffs-XXXXXX%s", directory, extension) < 0) return strdup("");
  int descriptor = mkstemps(name, (int)strlen(extension));
  if (descriptor < 0) *name = '\0';
  else close(descriptor);
  return name;
}

struct TF_Thread {
  pthread_t id;
  void (*work)(void *);
  void *argument;
};

static void *run_thread(void *thread) {
  ((TF_Thread *)thread)->work(((TF_Thread *)thread)->argument);
  return NULL;
}

void Tf_DefaultThreadOptions(TF_ThreadOptions *options) {
  *options = (TF_ThreadOptions){.numa_node = -1};
}

/* Returns NULL if the system has no thread to give. */
TF_Thread *Tf_StartThread(const TF_ThreadOptions *options, const char *name, void (*work)(void *),
                          void *argument) {
  (void)name;
  TF_Thread *thread = malloc(sizeof *thread);
  if (!thread) return NULL;
  *thread = (TF_Thread){.work = work, .argument = argument};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  if (options && options->stack_size) pthread_attr_setstacksize(&attributes, options->stack_size);
  if (options && options->guard_size) pthread_attr_setguardsize(&attributes, options->guard_size);
  if (pthread_create(&thread->id, &attributes, run_thread, thread) != 0) {
    free(thread);
    thread = NULL;
  }
  pthread_attr_destroy(&attributes);
  return thread;
}

void Tf_JoinThread(TF_Thread *thread) {
  if (thread) pthread_join(thread->id, NULL);
  free(thread);
}
