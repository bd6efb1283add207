/* The per-record loops of a checkpoint index. In Python each costs microseconds a record, which is
 * the whole time that TensorFlow needs to load a small tensor. Every input is untrusted.
 * The last loop copies a snapshot. loops.h states the contracts. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "loops.h"

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };
enum { DTYPE = 1, SHAPE, SHARD, OFFSET, SIZE, CHECKSUM, SLICES }; /* BundleEntryProto */
enum { DIM = 2, UNKNOWN_RANK = 3, DIM_SIZE = 1 };                 /* TensorShapeProto */
enum { EXTENT = 1, START = 1, LENGTH };                           /* TensorSliceProto */
#define TAG(number, type) ((uint64_t)(number) << 3 | (type))

typedef struct {
  const uint8_t *at, *end;
} Cursor;

static int get_varint(Cursor *in, uint64_t *value) {
  *value = 0;
  for (int shift = 0; shift < 70 && in->at < in->end; shift += 7) {
    uint8_t byte = *in->at++;
    *value |= (uint64_t)(byte & 127) << shift;
    if (byte < 128) return 1;
  }
  return 0;
}

static int get_bytes(Cursor *in, uint64_t size, Cursor *bytes) {
  if (size > (uint64_t)(in->end - in->at)) return 0;
  *bytes = (Cursor){in->at, in->at + size};
  in->at += size;
  return 1;
}

/* One protobuf field: a number in `value`, or a delimited field's content in `bytes`. */
static int get_field(Cursor *in, uint64_t *tag, uint64_t *value, Cursor *bytes) {
  if (!get_varint(in, tag) || *tag < 8) return 0;
  switch (*tag & 7) {
    case VARINT:
      return get_varint(in, value);
    case DELIMITED:
      return get_varint(in, value) && get_bytes(in, *value, bytes);
    case FIXED64:
      return get_bytes(in, 8, bytes);
    case FIXED32:
      if (!get_bytes(in, 4, bytes)) return 0;
      *value = 0;
      for (int i = 0; i < 4; i++) *value |= (uint64_t)bytes->at[i] << 8 * i;
      return 1;
  }
  return 0;
}

static uint8_t *put_varint(uint8_t *out, uint64_t value) {
  for (; value > 127; value >>= 7) *out++ = (uint8_t)(value | 128);
  *out++ = (uint8_t)value;
  return out;
}

static uint8_t *put_fixed32(uint8_t *out, uint64_t value) {
  for (int i = 0; i < 4; i++) *out++ = (uint8_t)(value >> 8 * i);
  return out;
}

static uint8_t *put_bytes(uint8_t *out, const uint8_t *bytes, int64_t size) {
  memcpy(out, bytes, (size_t)size);
  return out + size;
}

/* proto3 leaves out a zero. */
static uint8_t *put_number(uint8_t *out, int field, int64_t value) {
  return value ? put_varint(put_varint(out, TAG(field, VARINT)), (uint64_t)value) : out;
}

int64_t decode_varints(const uint8_t *data, int64_t size, uint64_t *values, int64_t count) {
  Cursor in = {data, data + size};
  for (int64_t i = 0; i < count; i++)
    if (!get_varint(&in, &values[i])) return -1;
  return in.at - data;
}

int64_t encode_varints(const uint64_t *values, int64_t count, uint8_t *out) {
  uint8_t *at = out;
  for (int64_t i = 0; i < count; i++) at = put_varint(at, values[i]);
  return at - out;
}

int64_t decode_records(const uint8_t *data, int64_t size, int64_t *key_bytes, uint8_t *keys,
                       int64_t *key_bounds, int64_t *value_starts, int64_t *value_stops) {
  Cursor in = {data, data + size}, suffix, value;
  uint64_t shared, added, value_size, previous_size = 0;
  int64_t count = 0;
  for (*key_bytes = 0; in.at < in.end; count++) {
    if (!get_varint(&in, &shared) || !get_varint(&in, &added) || !get_varint(&in, &value_size) ||
        shared > previous_size || !get_bytes(&in, added, &suffix) ||
        !get_bytes(&in, value_size, &value) || *key_bytes > INT64_MAX / 2)
      return -1;
    if (keys) {
      uint8_t *key = keys + *key_bytes, *previous = key - previous_size;
      uint64_t dropped = previous_size - shared;
      int order = memcmp(suffix.at, previous + shared, added < dropped ? added : dropped);
      if (count && (order < 0 || (order == 0 && added <= dropped))) return -1;
      put_bytes(put_bytes(key, previous, (int64_t)shared), suffix.at, (int64_t)added);
      key_bounds[count + 1] = *key_bytes + (int64_t)(shared + added);
      value_starts[count] = value.at - data;
      value_stops[count] = value.end - data;
    }
    previous_size = shared + added;
    *key_bytes += (int64_t)previous_size;
  }
  return count;
}

int64_t encode_block(const uint8_t *keys, const int64_t *key_bounds, const uint8_t *values,
                     const int64_t *value_bounds, const int64_t *order, int64_t *next,
                     int64_t count, int64_t interval, int64_t limit, uint8_t *out,
                     uint32_t *restarts) {
  uint8_t *at = out;
  int64_t first = *next, restart_count = 0, i = first;
  for (; i < count && at - out + 4 * restart_count + 4 < limit; i++) {
    int64_t row = order[i], shared = 0;
    const uint8_t *key = keys + key_bounds[row];
    int64_t key_size = key_bounds[row + 1] - key_bounds[row];
    int64_t value_size = value_bounds[row + 1] - value_bounds[row];
    if ((i - first) % interval == 0) {
      restarts[restart_count++] = (uint32_t)(at - out);
    } else {
      const uint8_t *previous = keys + key_bounds[order[i - 1]];
      const uint8_t *end = keys + key_bounds[order[i - 1] + 1];
      while (shared < key_size && previous + shared < end && previous[shared] == key[shared])
        shared++;
    }
    at = put_varint(put_varint(at, (uint64_t)shared), (uint64_t)(key_size - shared));
    at = put_bytes(put_varint(at, (uint64_t)value_size), key + shared, key_size - shared);
    at = put_bytes(at, values + value_bounds[row], value_size);
  }
  for (int64_t restart = 0; restart < restart_count; restart++)
    at = put_fixed32(at, restarts[restart]);
  *next = i;
  return put_fixed32(at, (uint64_t)restart_count) - out;
}

/* `volume` leaves out zero dimensions, so that it bounds the strides of an empty tensor too. */
static int decode_shape(Cursor in, Entry *entry, int64_t *volume, int64_t *dims) {
  uint64_t tag, value;
  Cursor dim, ignored;
  while (in.at < in.end) {
    if (!get_field(&in, &tag, &value, &dim)) return 0;
    if (tag == TAG(UNKNOWN_RANK, VARINT) && value) return 0;
    if (tag != TAG(DIM, DELIMITED)) continue;
    int64_t size = 0;
    while (dim.at < dim.end) {
      if (!get_field(&dim, &tag, &value, &ignored)) return 0;
      if (tag == TAG(DIM_SIZE, VARINT)) size = (int64_t)value;
    }
    if (size < 0 || size > MAX_ELEMENTS / *volume || entry->rank == MAX_RANK) return 0;
    *volume *= size ? size : 1;
    entry->count *= size;
    dims[entry->rank++] = size;
  }
  return 1;
}

int64_t decode_entries(const uint8_t *data, const int64_t *starts, const int64_t *stops,
                       int64_t count, Entry *entries, int64_t *dims) {
  for (int64_t i = 0; i < count; i++) {
    Cursor in = {data + starts[i], data + stops[i]}, bytes;
    Entry entry = {.count = 1};
    uint64_t tag, value;
    int64_t volume = 1;
    while (in.at < in.end) {
      if (!get_field(&in, &tag, &value, &bytes)) return i;
      switch (tag) {
        case TAG(DTYPE, VARINT): entry.dtype = (int32_t)value; break;
        case TAG(SHARD, VARINT): entry.shard = (int32_t)value; break;
        case TAG(OFFSET, VARINT): entry.offset = (int64_t)value; break;
        case TAG(SIZE, VARINT): entry.size = (int64_t)value; break;
        case TAG(CHECKSUM, FIXED32): entry.checksum = (int64_t)value; break;
        case TAG(SLICES, DELIMITED): entry.slice_count++; break;
        case TAG(SHAPE, DELIMITED):
          if (!decode_shape(bytes, &entry, &volume, dims)) return i;
      }
    }
    if (entry.shard < 0 || entry.offset < 0 || entry.size < 0 ||
        entry.size > INT64_MAX - entry.offset)
      return i;
    entries[i] = entry;
    dims += entry.rank;
  }
  return count;
}

void encode_entries(const Entry *entries, int64_t count, const int64_t *dims, const uint8_t *extras,
                    const int64_t *extra_bounds, uint8_t *out, int64_t *bounds) {
  uint8_t shape[MAX_RANK * 13];
  for (int64_t i = 0; i < count; i++) {
    const Entry *entry = &entries[i];
    uint8_t *shape_end = shape;
    for (int64_t axis = 0; axis < entry->rank; axis++) {
      uint8_t *dim = shape_end;
      shape_end = put_number(dim + 2, DIM_SIZE, *dims++);
      dim[0] = TAG(DIM, DELIMITED);
      dim[1] = (uint8_t)(shape_end - dim - 2);
    }
    uint8_t *at = put_number(out + bounds[i], DTYPE, entry->dtype);
    at = put_varint(put_varint(at, TAG(SHAPE, DELIMITED)), (uint64_t)(shape_end - shape));
    at = put_bytes(at, shape, shape_end - shape);
    at = put_number(put_number(at, SHARD, entry->shard), OFFSET, entry->offset);
    at = put_number(at, SIZE, entry->size);
    if (entry->checksum)
      at = put_fixed32(put_varint(at, TAG(CHECKSUM, FIXED32)), (uint64_t)entry->checksum);
    at = put_bytes(at, extras + extra_bounds[i], extra_bounds[i + 1] - extra_bounds[i]);
    bounds[i + 1] = at - out;
  }
}

static int decode_extent(Cursor in, int64_t *extent) {
  uint64_t tag, value;
  Cursor ignored;
  extent[0] = 0;
  extent[1] = WHOLE_AXIS;
  while (in.at < in.end) {
    if (!get_field(&in, &tag, &value, &ignored)) return 0;
    if (tag == TAG(START, VARINT)) extent[0] = (int64_t)value;
    if (tag == TAG(LENGTH, VARINT)) extent[1] = (int64_t)value;
  }
  return 1;
}

int64_t decode_slices(const uint8_t *data, int64_t size, int field, int64_t rank,
                      int64_t *extents) {
  Cursor in = {data, data + size}, slice, extent;
  uint64_t tag, value;
  int64_t count = 0, axes = 0;
  while (in.at < in.end) {
    if (!get_field(&in, &tag, &value, &slice)) return -1;
    if (tag != TAG(field, DELIMITED)) continue;
    while (slice.at < slice.end) {
      if (!get_field(&slice, &tag, &value, &extent)) return -1;
      if (tag == TAG(EXTENT, DELIMITED) && !decode_extent(extent, extents + 2 * axes++)) return -1;
    }
    if (axes != ++count * rank) return -1;
  }
  return count;
}

int64_t encode_slices(const int64_t *boxes, int64_t count, int64_t rank, uint8_t *out) {
  uint8_t slice[MAX_RANK * 24], *at = out;
  for (const int64_t *box = boxes; count--; box += 2 * rank) {
    uint8_t *end = slice;
    for (int64_t axis = 0; axis < rank; axis++) {
      uint8_t *extent = end;
      end = put_number(extent + 2, START, box[axis]);
      end = put_varint(put_varint(end, TAG(LENGTH, VARINT)), (uint64_t)box[rank + axis]);
      extent[0] = TAG(EXTENT, DELIMITED);
      extent[1] = (uint8_t)(end - extent - 2);
    }
    at = put_varint(put_varint(at, TAG(SLICES, DELIMITED)), (uint64_t)(end - slice));
    at = put_bytes(at, slice, end - slice);
  }
  return at - out;
}

void copy_spans(char *memory, const Span *spans, int64_t count, int64_t start, int64_t stop) {
  for (const Span *span = spans; span < spans + count; span++) {
    int64_t from = span->offset > start ? span->offset : start;
    int64_t to = span->offset + span->size < stop ? span->offset + span->size : stop;
    if (from < to) memcpy(memory + from, span->buffer + (from - span->offset), (size_t)(to - from));
  }
}
