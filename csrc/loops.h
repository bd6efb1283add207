/* Read by cffi as well as by the compiler, so it holds plain declarations only.
 * "Bounds" arrays have one more item than there are records: record i spans bounds[i:i+2]. */

#define MAX_RANK 254
#define MAX_ELEMENTS 0x3ffffffffffffff

/* A BundleEntryProto without its dimensions and slices. `count` is the number of elements. */
typedef struct {
  int32_t dtype, shard, rank, slice_count;
  int64_t offset, size, checksum, count;
} Entry;

/* Reads `count` varints. Returns the bytes used, or -1 if the data ends first. */
int64_t decode_varints(const uint8_t *data, int64_t size, uint64_t *values, int64_t count);

/* Needs 10 bytes of room a value. Returns the bytes used. */
int64_t encode_varints(const uint64_t *values, int64_t count, uint8_t *out);

/* Expands a table's prefix-compressed records. With NULL `keys` it only counts and measures.
 * Returns the count, or -1 if a record is malformed or the keys do not strictly increase. */
int64_t decode_records(const uint8_t *data, int64_t size, int64_t *key_bytes, uint8_t *keys,
                       int64_t *key_bounds, int64_t *value_starts, int64_t *value_stops);

/* Writes one block of the records that `order` lists, from `order[*next]` until it reaches `limit`
 * bytes, and advances `*next`. Needs room for each record plus 40 bytes, and `count` restarts.
 * Returns the block's size. */
int64_t encode_block(const uint8_t *keys, const int64_t *key_bounds, const uint8_t *values,
                     const int64_t *value_bounds, const int64_t *order, int64_t *next,
                     int64_t count, int64_t interval, int64_t limit, uint8_t *out,
                     uint32_t *restarts);

/* Parses entries, with all their dimensions in a row in `dims`, which needs an item for every two
 * bytes of input. Returns `count`, or the number of the first malformed or impossible entry. */
int64_t decode_entries(const uint8_t *data, const int64_t *starts, const int64_t *stops,
                       int64_t count, Entry *entries, int64_t *dims);

/* Serialises entries, each followed by its `extras`, from `bounds[0]` on. Ranks are at most
 * MAX_RANK. Needs room for the extras, 64 bytes an entry and 13 a dimension. */
void encode_entries(const Entry *entries, int64_t count, const int64_t *dims, const uint8_t *extras,
                    const int64_t *extra_bounds, uint8_t *out, int64_t *bounds);

#define WHOLE_AXIS -1

/* Parses the TensorSliceProtos in a message's `field` into a start and a length for each axis, the
 * length being WHOLE_AXIS if it is left out. `extents` needs an item for every byte of input.
 * Returns the number of slices, or -1 if one is malformed or does not have `rank` axes. */
int64_t decode_slices(const uint8_t *data, int64_t size, int field, int64_t rank, int64_t *extents);

/* Serialises slices, each given as `rank` starts and then `rank` lengths, as an entry's field.
 * `rank` is at most MAX_RANK. Needs 3 bytes of room a slice and 24 an axis. Returns those used. */
int64_t encode_slices(const int64_t *boxes, int64_t count, int64_t rank, uint8_t *out);

#define BULK_SIZE 0x100000

typedef struct {
  int64_t offset, size;
  char *buffer;
} Span;

/* Copies each span's buffer to its offset in `memory`, but only what falls in [start, stop). From
 * Python, each copy could wait 5 ms to get the GIL back. */
void copy_spans(char *memory, const Span *spans, int64_t count, int64_t start, int64_t stop);

/* Reads each span in turn, until one is short or fails, and returns the bytes read in all. With
 * `in_huge_pages`, stretches of BULK_SIZE or more that are not cached yet get cached in huge pages.
 * `finished` gets CLOCK_MONOTONIC's seconds at the end. It is in page_cache.c, as are the next two. */
int64_t read_spans(int descriptor, const Span *spans, int64_t count, int in_huge_pages,
                   double *finished);

/* Takes or renews a read lease on a file, which makes writers wait, and brings part of its map into
 * memory. Returns 0 if the file cannot be leased or read, or a writer has it open. */
int lease_pages(int descriptor, char *start, int64_t size);

/* Extends a file to `size` with unwritten blocks, if its filesystem can. posix_fallocate would
 * write to every block where it cannot. */
void reserve_blocks(int descriptor, int64_t size);

/* Replaces each item of an array of Python objects with a record of `data`, as `bytes` or as text.
 * Returns 0 if memory ran out. It is in objects.c. */
int split_into_objects(const char *data, const int64_t *bounds, int64_t count, int as_text,
                       void **objects);

/* Makes an exit with status 0 end with status 1. It is in exit_status.c. */
void fail_a_successful_exit(void);
