/* A filesystem plugin for tffs and for TensorFlow: `disk:///a/b` is the local file `/a/b`.
 * Slots that are left out, such as copy and glob, get the host's defaults. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tffs_plugin.h"

#define SCHEME "disk"

/* Reports `errno` if a system call failed, and returns whether it succeeded. */
static bool check(int64_t result, const char *action, TF_Status *status) {
  if (result < 0) TF_SetStatusFromIOError(status, errno, action);
  return result >= 0;
}

/* An open file is just its descriptor, stored in the wrapper's pointer. */
#define DESCRIPTOR(file) ((int)(intptr_t)(file)->plugin_file)

static void reader_cleanup(TF_RandomAccessFile *file) { close(DESCRIPTOR(file)); }

static int64_t reader_read(const TF_RandomAccessFile *file, uint64_t offset, size_t n, char *buffer,
                           TF_Status *status) {
  size_t done = 0;
  while (done < n) {
    ssize_t count = pread(DESCRIPTOR(file), buffer + done, n - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (!check(count, "cannot read", status)) return -1;
    if (count == 0) {
      TF_SetStatus(status, TF_OUT_OF_RANGE, "the file ends here");
      break;
    }
    done += count;
  }
  return done;
}

static void writer_cleanup(TF_WritableFile *file) {
  if (DESCRIPTOR(file) >= 0) close(DESCRIPTOR(file));
}

static void writer_append(const TF_WritableFile *file, const char *data, size_t n,
                          TF_Status *status) {
  for (size_t done = 0; done < n;) {
    ssize_t count = write(DESCRIPTOR(file), data + done, n - done);
    if (count < 0 && errno == EINTR) continue;
    if (!check(count, "cannot write", status)) return;
    done += count;
  }
}

static int64_t writer_tell(const TF_WritableFile *file, TF_Status *status) {
  off_t position = lseek(DESCRIPTOR(file), 0, SEEK_END);
  return check(position, "cannot tell", status) ? position : -1;
}

static void writer_sync(const TF_WritableFile *file, TF_Status *status) {
  check(fsync(DESCRIPTOR(file)), "cannot sync", status);
}

static void writer_close(const TF_WritableFile *file, TF_Status *status) {
  check(close(DESCRIPTOR(file)), "cannot close", status);
  ((TF_WritableFile *)file)->plugin_file = (void *)-1;
}

typedef struct {
  void *address;
  size_t length;
} Mapping;

static const void *region_data(const TF_ReadOnlyMemoryRegion *region) {
  return ((Mapping *)region->plugin_memory_region)->address;
}

static uint64_t region_length(const TF_ReadOnlyMemoryRegion *region) {
  return ((Mapping *)region->plugin_memory_region)->length;
}

static void region_cleanup(TF_ReadOnlyMemoryRegion *region) {
  munmap((void *)region_data(region), region_length(region));
  free(region->plugin_memory_region);
}

/* A filesystem with state, such as a connection, would keep it in `fs->plugin_filesystem`. */
static void init(TF_Filesystem *fs, TF_Status *status) {}
static void cleanup(TF_Filesystem *fs) {}

static char *translate_name(const TF_Filesystem *fs, const char *url) {
  const char *path = strstr(url, "://");
  return strdup(path ? path + strlen("://") : url);
}

/* Returns a descriptor, or -1 with the status set. */
static int open_file(const char *path, int flags, struct stat *found, TF_Status *status) {
  int descriptor = open(path, flags | O_CLOEXEC, 0666);
  if (!check(descriptor, "cannot open", status)) return -1;
  if (check(fstat(descriptor, found), "cannot stat", status)) {
    if (!S_ISDIR(found->st_mode)) return descriptor;
    TF_SetStatus(status, TF_FAILED_PRECONDITION, "it is a directory");
  }
  close(descriptor);
  return -1;
}

static void *open_handle(const char *path, int flags, TF_Status *status) {
  struct stat found;
  return (void *)(intptr_t)open_file(path, flags, &found, status);
}

static void new_reader(const TF_Filesystem *fs, const char *path, TF_RandomAccessFile *file,
                       TF_Status *status) {
  file->plugin_file = open_handle(path, O_RDONLY, status);
}

static void new_writer(const TF_Filesystem *fs, const char *path, TF_WritableFile *file,
                       TF_Status *status) {
  file->plugin_file = open_handle(path, O_WRONLY | O_CREAT | O_TRUNC, status);
}

static void new_appender(const TF_Filesystem *fs, const char *path, TF_WritableFile *file,
                         TF_Status *status) {
  file->plugin_file = open_handle(path, O_WRONLY | O_CREAT | O_APPEND, status);
}

static void new_region(const TF_Filesystem *fs, const char *path, TF_ReadOnlyMemoryRegion *region,
                       TF_Status *status) {
  struct stat found;
  int descriptor = open_file(path, O_RDONLY, &found, status);
  if (descriptor < 0) return;
  Mapping *mapping = malloc(sizeof *mapping);
  void *address = MAP_FAILED;
  if (mapping) address = mmap(NULL, found.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (check(address == MAP_FAILED ? -1 : 0, "cannot map", status)) {
    *mapping = (Mapping){address, found.st_size};
    region->plugin_memory_region = mapping;
  } else {
    free(mapping);
  }
  close(descriptor);
}

static void create_dir(const TF_Filesystem *fs, const char *path, TF_Status *status) {
  check(mkdir(path, 0777), "cannot create the directory", status);
}

static void delete_file(const TF_Filesystem *fs, const char *path, TF_Status *status) {
  check(unlink(path), "cannot delete", status);
}

static void delete_dir(const TF_Filesystem *fs, const char *path, TF_Status *status) {
  check(rmdir(path), "cannot delete the directory", status);
}

static int delete_entry(const char *path, const struct stat *found, int kind, struct FTW *walk) {
  return remove(path);
}

/* The hosts' default would follow symbolic links out of the directory. */
static void delete_recursively(const TF_Filesystem *fs, const char *path, uint64_t *files_left,
                               uint64_t *dirs_left, TF_Status *status) {
  *files_left = 0;
  *dirs_left = !check(nftw(path, delete_entry, 32, FTW_DEPTH | FTW_PHYS), "cannot delete", status);
}

static void rename_file(const TF_Filesystem *fs, const char *source, const char *target,
                        TF_Status *status) {
  check(rename(source, target), "cannot rename", status);
}

static void path_exists(const TF_Filesystem *fs, const char *path, TF_Status *status) {
  check(access(path, F_OK), "cannot find it", status);
}

static void stat_path(const TF_Filesystem *fs, const char *path, TF_FileStatistics *statistics,
                      TF_Status *status) {
  struct stat found;
  if (!check(stat(path, &found), "cannot stat", status)) return;
  statistics->length = found.st_size;
  statistics->mtime_nsec = found.st_mtim.tv_sec * 1000000000LL + found.st_mtim.tv_nsec;
  statistics->is_directory = S_ISDIR(found.st_mode);
}

static int is_child(const struct dirent *entry) {
  return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

/* The host frees the array and each string, so the blocks from `scandir` are reused for them. */
static int get_children(const TF_Filesystem *fs, const char *path, char ***entries,
                        TF_Status *status) {
  struct dirent **found;
  int count = scandir(path, &found, is_child, NULL);
  if (!check(count, "cannot list", status)) return -1;
  for (int n = 0; n < count; n++) memmove(found[n], found[n]->d_name, strlen(found[n]->d_name) + 1);
  *entries = (char **)found;
  return count;
}

/* The host frees the tables too, so they cannot be static. */
static void *copy_of(const void *source, size_t size) {
  void *copy = malloc(size);
  return copy ? memcpy(copy, source, size) : NULL;
}

#define NEW(type, ...) copy_of(&(type){__VA_ARGS__}, sizeof(type))

void TF_InitPlugin(TF_FilesystemPluginInfo *info) {
  TF_FilesystemPluginOps ops = {.scheme = strdup(SCHEME)};
  TF_SetFilesystemVersionMetadata(&ops);
  ops.filesystem_ops = NEW(
      TF_FilesystemOps, .init = init, .cleanup = cleanup, .translate_name = translate_name,
      .new_random_access_file = new_reader, .new_writable_file = new_writer,
      .new_appendable_file = new_appender, .new_read_only_memory_region_from_file = new_region,
      .create_dir = create_dir, .delete_file = delete_file, .delete_dir = delete_dir,
      .delete_recursively = delete_recursively, .rename_file = rename_file,
      .path_exists = path_exists, .stat = stat_path, .get_children = get_children);
  ops.random_access_file_ops =
      NEW(TF_RandomAccessFileOps, .cleanup = reader_cleanup, .read = reader_read);
  ops.writable_file_ops = NEW(TF_WritableFileOps, .cleanup = writer_cleanup, .append = writer_append,
                              .tell = writer_tell, .sync = writer_sync, .close = writer_close);
  ops.read_only_memory_region_ops = NEW(TF_ReadOnlyMemoryRegionOps, .cleanup = region_cleanup,
                                        .data = region_data, .length = region_length);
  info->plugin_memory_allocate = malloc;
  info->plugin_memory_free = free;
  info->ops = copy_of(&ops, sizeof ops);
  info->num_schemes = info->ops ? 1 : 0;
}
