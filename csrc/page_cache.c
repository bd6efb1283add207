/* Reading many spans of a file in one call, in such a way that the kernel caches it in huge pages.
 *
 * Parallel reads of a cold file fill the page cache a few small pages at a time, which costs more
 * than the device takes. A fault in a map that asks for huge pages fetches 2 MiB as one page, and
 * later reads and maps of that page are faster too. This is in C so that all the faults and reads
 * give up the GIL once between them. */

#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "loops.h"

enum { HUGE_PAGE_SIZE = 2 << 20, POPULATE_READ = 22 }; /* Older headers lack MADV_POPULATE_READ. */
enum { MAX_GAP = 64 << 10 };                           /* Between spans that count as one stretch. */

/* Only a hint, so failures are left for the read to report. Unlike touching the map, madvise
 * raises no signal if the file has shrunk. */
static void fetch_huge_pages(int descriptor, int64_t start, int64_t stop) {
#ifdef __linux__
  start -= start % HUGE_PAGE_SIZE;
  size_t length = (size_t)(stop - start);
  char *map = mmap(NULL, length, PROT_READ, MAP_SHARED, descriptor, start);
  if (map == MAP_FAILED) return;
  if (!madvise(map, length, MADV_HUGEPAGE))
    for (size_t at = 0; at < length; at += HUGE_PAGE_SIZE)
      if (madvise(map + at, 1, POPULATE_READ)) break;
  munmap(map, length);
#endif
}

/* Returns where the stretch of neighbouring spans that starts with the first one ends. */
static int64_t end_of_stretch(const Span *spans, int64_t count) {
  int64_t stop = spans[0].offset + spans[0].size;
  for (int64_t i = 1; i < count && stop - spans[0].offset < HUGE_PAGE_SIZE; i++) {
    if (spans[i].offset < stop || spans[i].offset - stop > MAX_GAP) break;
    stop = spans[i].offset + spans[i].size;
  }
  return stop;
}

int64_t read_spans(int descriptor, const Span *spans, int64_t count, int in_huge_pages,
                   double *finished) {
  int64_t total = 0, stop = 0;
  for (int64_t i = 0; i < count; i++) {
    Span span = spans[i];
    if (in_huge_pages && span.offset >= stop) {
      stop = end_of_stretch(spans + i, count - i);
      if (stop - span.offset >= BULK_SIZE) fetch_huge_pages(descriptor, span.offset, stop);
    }
    int64_t size = pread(descriptor, span.buffer, (size_t)span.size, span.offset);
    if (size > 0) total += size;
    if (size != span.size) break;
  }
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *finished = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
  return total;
}

int lease_pages(int descriptor, char *start, int64_t size) {
#ifdef __linux__
  /* A waiting writer makes the kernel signal us. SIGURG is ignored by default; SIGIO kills. */
  if (fcntl(descriptor, F_SETSIG, SIGURG) || fcntl(descriptor, F_SETLEASE, F_RDLCK)) return 0;
  size_t before = (uintptr_t)start % (size_t)getpagesize();
  return !madvise(start - before, before + (size_t)size, POPULATE_READ);
#else
  return 0;
#endif
}

void reserve_blocks(int descriptor, int64_t size) {
#ifdef __linux__
  (void)!fallocate(descriptor, 0, 0, size);
#endif
}
