/* The interface of a filesystem plugin, for C99 and C++. It has the binary layout of TensorFlow's
 * modular filesystem, so one library serves both hosts. Link nothing: the host supplies the
 * functions at the end of this file.
 *
 * Statuses. Every call gets a status that is OK, and fails by setting it.
 *
 * Memory. The host frees, with `plugin_memory_free`: the `ops` array, each scheme, each table,
 * what `translate_name` returns, and a listing's strings and array. None of these may be static or
 * shared. The host owns the wrapper structs, and lends paths and buffers for one call.
 *
 * Versions. Slots are only ever appended, and the host copies as many as both sides know. Any
 * slot that is not marked as required may be NULL.
 */
#ifndef TFFS_PLUGIN_H
#define TFFS_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Types. The build gives this section to cffi, so it must stay free of macros. */

typedef enum TF_Code {
  TF_OK = 0,
  TF_CANCELLED = 1,
  TF_UNKNOWN = 2,
  TF_INVALID_ARGUMENT = 3,
  TF_DEADLINE_EXCEEDED = 4,
  TF_NOT_FOUND = 5,
  TF_ALREADY_EXISTS = 6,
  TF_PERMISSION_DENIED = 7,
  TF_RESOURCE_EXHAUSTED = 8,
  TF_FAILED_PRECONDITION = 9,
  TF_ABORTED = 10,
  TF_OUT_OF_RANGE = 11,
  TF_UNIMPLEMENTED = 12,
  TF_INTERNAL = 13,
  TF_UNAVAILABLE = 14,
  TF_DATA_LOSS = 15,
  TF_UNAUTHENTICATED = 16
} TF_Code;

typedef struct TF_Status TF_Status;

/* Wrappers, in which `init` and the `new_*` slots store the plugin's own object. */
typedef struct TF_Filesystem { void *plugin_filesystem; } TF_Filesystem;
typedef struct TF_RandomAccessFile { void *plugin_file; } TF_RandomAccessFile;
typedef struct TF_WritableFile { void *plugin_file; } TF_WritableFile;
typedef struct TF_ReadOnlyMemoryRegion { void *plugin_memory_region; } TF_ReadOnlyMemoryRegion;

typedef struct TF_FileStatistics {
  int64_t length;
  int64_t mtime_nsec;
  bool is_directory;
} TF_FileStatistics;

typedef struct TF_TransactionToken {
  void *token;
  TF_Filesystem *owner;
} TF_TransactionToken;

typedef enum TF_Filesystem_Option_Type {
  TF_Filesystem_Option_Type_Int = 0,
  TF_Filesystem_Option_Type_Real = 1,
  TF_Filesystem_Option_Type_Buffer = 2
} TF_Filesystem_Option_Type;

typedef union TF_Filesystem_Option_Value_Union {
  int64_t int_val;
  double real_val;
  struct {
    char *buf;
    int buf_length;
  } buffer_val;
} TF_Filesystem_Option_Value_Union;

typedef struct TF_Filesystem_Option_Value {
  int type_tag;
  int num_values;
  TF_Filesystem_Option_Value_Union *values;
} TF_Filesystem_Option_Value;

typedef struct TF_Filesystem_Option {
  char *name;
  char *description;
  int per_file;
  TF_Filesystem_Option_Value *value;
} TF_Filesystem_Option;

/* In each file table `cleanup` is required. It runs once, last, and only if the open succeeded. */

typedef struct TF_RandomAccessFileOps {
  void (*cleanup)(TF_RandomAccessFile *file);
  /* Thread-safe. Returns the count, with OUT_OF_RANGE if the file ended first; -1 on failure. */
  int64_t (*read)(const TF_RandomAccessFile *file, uint64_t offset, size_t n, char *buffer,
                  TF_Status *status);
} TF_RandomAccessFileOps;

/* One thread at a time uses a writable file. */
typedef struct TF_WritableFileOps {
  void (*cleanup)(TF_WritableFile *file); /* May come without a `close`. */
  /* Writes every byte, or fails. */
  void (*append)(const TF_WritableFile *file, const char *buffer, size_t n, TF_Status *status);
  int64_t (*tell)(const TF_WritableFile *file, TF_Status *status);
  void (*flush)(const TF_WritableFile *file, TF_Status *status); /* Empties your buffers. */
  void (*sync)(const TF_WritableFile *file, TF_Status *status);  /* Makes the bytes durable. */
  void (*close)(const TF_WritableFile *file, TF_Status *status); /* Makes them visible. */
} TF_WritableFileOps;

/* All slots are required. */
typedef struct TF_ReadOnlyMemoryRegionOps {
  void (*cleanup)(TF_ReadOnlyMemoryRegion *region);
  const void *(*data)(const TF_ReadOnlyMemoryRegion *region);
  uint64_t (*length)(const TF_ReadOnlyMemoryRegion *region);
} TF_ReadOnlyMemoryRegionOps;

/* Any number of threads call these at once. Paths come from `translate_name`; a glob does not.
 * A missing path is NOT_FOUND, and a path of the wrong kind is FAILED_PRECONDITION. */
typedef struct TF_FilesystemOps {
  void (*init)(TF_Filesystem *fs, TF_Status *status); /* Required. */
  void (*cleanup)(TF_Filesystem *fs);                 /* Required. */
  void (*new_random_access_file)(const TF_Filesystem *fs, const char *path,
                                 TF_RandomAccessFile *file, TF_Status *status);
  void (*new_writable_file)(const TF_Filesystem *fs, const char *path, TF_WritableFile *file,
                            TF_Status *status);
  void (*new_appendable_file)(const TF_Filesystem *fs, const char *path, TF_WritableFile *file,
                              TF_Status *status);
  void (*new_read_only_memory_region_from_file)(const TF_Filesystem *fs, const char *path,
                                                TF_ReadOnlyMemoryRegion *region, TF_Status *status);
  void (*create_dir)(const TF_Filesystem *fs, const char *path, TF_Status *status);
  void (*recursively_create_dir)(const TF_Filesystem *fs, const char *path, TF_Status *status);
  void (*delete_file)(const TF_Filesystem *fs, const char *path, TF_Status *status);
  void (*delete_dir)(const TF_Filesystem *fs, const char *path, TF_Status *status);
  void (*delete_recursively)(const TF_Filesystem *fs, const char *path, uint64_t *undeleted_files,
                             uint64_t *undeleted_dirs, TF_Status *status);
  void (*rename_file)(const TF_Filesystem *fs, const char *source, const char *target,
                      TF_Status *status);
  void (*copy_file)(const TF_Filesystem *fs, const char *source, const char *target,
                    TF_Status *status);
  void (*path_exists)(const TF_Filesystem *fs, const char *path, TF_Status *status);
  /* True if all exist. Sets one status a path, unless `statuses` is NULL. */
  bool (*paths_exist)(const TF_Filesystem *fs, char **paths, int count, TF_Status **statuses);
  void (*stat)(const TF_Filesystem *fs, const char *path, TF_FileStatistics *statistics,
               TF_Status *status);
  /* TensorFlow reads only the status, so report FAILED_PRECONDITION for a file. */
  bool (*is_directory)(const TF_Filesystem *fs, const char *path, TF_Status *status);
  int64_t (*get_file_size)(const TF_Filesystem *fs, const char *path, TF_Status *status);
  /* Never returns NULL. Without this slot, `scheme://host/a/../b` becomes `/b`. */
  char *(*translate_name)(const TF_Filesystem *fs, const char *url);
  /* Listings return their length, or -1. Children are bare names; matches are whole URLs. */
  int (*get_children)(const TF_Filesystem *fs, const char *path, char ***entries,
                      TF_Status *status);
  int (*get_matching_paths)(const TF_Filesystem *fs, const char *glob, char ***entries,
                            TF_Status *status);
  void (*flush_caches)(const TF_Filesystem *fs);

  /* Of the remaining slots, the hosts call only `set_filesystem_configuration`. */
  int (*start_transaction)(const TF_Filesystem *, TF_TransactionToken **, TF_Status *);
  int (*end_transaction)(const TF_Filesystem *, TF_TransactionToken *, TF_Status *);
  int (*add_to_transaction)(const TF_Filesystem *, const char *, TF_TransactionToken *,
                            TF_Status *);
  int (*get_transaction_for_path)(const TF_Filesystem *, const char *, TF_TransactionToken **,
                                  TF_Status *);
  int (*get_or_start_transaction_for_path)(const TF_Filesystem *, const char *,
                                           TF_TransactionToken **, TF_Status *);
  char *(*decode_transaction_token)(const TF_Filesystem *, const TF_TransactionToken *);
  void (*get_filesystem_configuration)(const TF_Filesystem *, TF_Filesystem_Option **, int *,
                                       TF_Status *);
  /* Gets the options of `tffs.configure`, after `init`. They are lent for the call. */
  void (*set_filesystem_configuration)(const TF_Filesystem *fs, const TF_Filesystem_Option *options,
                                       int count, TF_Status *status);
  void (*get_filesystem_configuration_option)(const TF_Filesystem *, const char *,
                                              TF_Filesystem_Option **, TF_Status *);
  void (*set_filesystem_configuration_option)(const TF_Filesystem *, const TF_Filesystem_Option *,
                                              TF_Status *);
  void (*get_filesystem_configuration_keys)(const TF_Filesystem *, char **, int *, TF_Status *);
} TF_FilesystemOps;

/* One scheme. A file table may be NULL if no slot opens such a file. */
typedef struct TF_FilesystemPluginOps {
  char *scheme;
  int filesystem_ops_abi;
  int filesystem_ops_api;
  size_t filesystem_ops_size;
  TF_FilesystemOps *filesystem_ops;
  int random_access_file_ops_abi;
  int random_access_file_ops_api;
  size_t random_access_file_ops_size;
  TF_RandomAccessFileOps *random_access_file_ops;
  int writable_file_ops_abi;
  int writable_file_ops_api;
  size_t writable_file_ops_size;
  TF_WritableFileOps *writable_file_ops;
  int read_only_memory_region_ops_abi;
  int read_only_memory_region_ops_api;
  size_t read_only_memory_region_ops_size;
  TF_ReadOnlyMemoryRegionOps *read_only_memory_region_ops;
} TF_FilesystemPluginOps;

typedef struct TF_FilesystemPluginInfo {
  size_t num_schemes;
  TF_FilesystemPluginOps *ops;
  void *(*plugin_memory_allocate)(size_t size); /* Required. */
  void (*plugin_memory_free)(void *memory);     /* Required. Must accept NULL. */
} TF_FilesystemPluginInfo;

typedef struct TF_Thread TF_Thread;

typedef struct TF_ThreadOptions {
  size_t stack_size; /* 0 is the system's default, here and below. */
  size_t guard_size;
  int numa_node; /* -1 is any. */
} TF_ThreadOptions;

/* Functions. */

/* The plugin defines this, and fills the zeroed struct. */
__attribute__((visibility("default"))) void TF_InitPlugin(TF_FilesystemPluginInfo *info);

/* Records the versions and the table sizes that the plugin is compiled with. */
static inline void TF_SetFilesystemVersionMetadata(TF_FilesystemPluginOps *ops) {
  ops->filesystem_ops_abi = ops->filesystem_ops_api = 0;
  ops->random_access_file_ops_abi = ops->random_access_file_ops_api = 0;
  ops->writable_file_ops_abi = ops->writable_file_ops_api = 0;
  ops->read_only_memory_region_ops_abi = ops->read_only_memory_region_ops_api = 0;
  ops->filesystem_ops_size = sizeof(TF_FilesystemOps);
  ops->random_access_file_ops_size = sizeof(TF_RandomAccessFileOps);
  ops->writable_file_ops_size = sizeof(TF_WritableFileOps);
  ops->read_only_memory_region_ops_size = sizeof(TF_ReadOnlyMemoryRegionOps);
}

/* The host defines the rest. */
TF_Status *TF_NewStatus(void);
void TF_DeleteStatus(TF_Status *status);
void TF_SetStatus(TF_Status *status, TF_Code code, const char *message); /* Copies the message. */
void TF_SetStatusFromIOError(TF_Status *status, int error_number, const char *context);
TF_Code TF_GetCode(const TF_Status *status);
const char *TF_Message(const TF_Status *status);

uint64_t TF_NowSeconds(void);
uint64_t TF_NowMicros(void);
uint64_t TF_NowNanos(void);
char *TF_GetTempFileName(const char *extension); /* The caller passes the result to `free`. */

void TF_DefaultThreadOptions(TF_ThreadOptions *options);
TF_Thread *TF_StartThread(const TF_ThreadOptions *options, const char *name, void (*work)(void *),
                          void *argument);
void TF_JoinThread(TF_Thread *thread); /* Also frees it. */

#ifdef __cplusplus
}
#endif

#endif
