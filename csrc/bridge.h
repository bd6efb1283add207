/* What Python sees of bridge.c. */
#include "tffs_plugin.h"

/* One call from TensorFlow. Each slot uses the members that it needs. */
typedef struct {
  const char *slot;
  const char *url;
  const char *target;
  uintptr_t file; /* The number that Python gave an open file. */
  uint64_t offset;
  char *buffer;
  size_t size;
  int64_t result;
  TF_FileStatistics *statistics;
  char ***entries;
  TF_Status *status;
} Call;

/* Small appends that C has taken without the GIL. Python owns this struct, and empties it before
 * it does anything else to the file. A writable file's number is this struct's address. */
typedef struct {
  size_t size;
  size_t capacity;
  char *data;
} Pending;

/* Finds TF_SetStatus in the TensorFlow that this process has loaded. */
bool bridge_bind(void);
/* Names the scheme that the next TF_InitPlugin announces. The string is borrowed until then. */
void bridge_announce(const char *scheme);
void bridge_set_message(Call *call, TF_Code code, const char *message);
/* Gives TensorFlow a copy of a listing. */
bool bridge_set_entries(Call *call, char **names, int count);
/* Raises a borrowed exception object on the main thread, once that is outside the bridge. */
void bridge_raise_later(void *exception);
/* Refuses every later call, and returns how many are still in Python. */
int bridge_close(void);
