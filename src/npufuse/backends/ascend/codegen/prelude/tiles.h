// Moves tiles between global memory and the chip, and broadcasts them there.
//
// A value that varies along the last axis is a tile: rows that lie `pitch` lanes apart. Any other is a column: one lane
// for each row. Barriers before and after a call are the caller's.

constexpr int64_t blockBytes = 32, blockLanes = 8, repeatLanes = 64, longestRepeatStride = 255;

template <HardEvent event> __aicore__ inline void handOver() {
  const event_t id = static_cast<event_t>(GetTPipePtr()->FetchEventID(event));
  SetFlag<event>(id);
  WaitFlag<event>(id);
}

__aicore__ inline float floatWithBits(int64_t bits) {
  union {
    uint32_t bits;
    float value;
  } word;
  word.bits = static_cast<uint32_t>(bits);
  return word.value;
}

__aicore__ inline uint32_t bitsOfFloat(float value) {
  union {
    float value;
    uint32_t bits;
  } word;
  word.value = value;
  return word.bits;
}

template <class T> __aicore__ inline LocalTensor<T> viewOf(const LocalTensor<uint8_t>& memory, uint32_t offset) {
  return memory[offset].template ReinterpretCast<T>();
}

template <class T> __aicore__ inline GlobalTensor<T> globalAt(GM_ADDR base, int64_t offset) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer((__gm__ T*)base + offset);
  return tensor;
}

template <class T>
__aicore__ inline void copyLanes(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count) {
  const LocalTensor<uint16_t> bits = src.template ReinterpretCast<uint16_t>();
  Or(dst.template ReinterpretCast<uint16_t>(), bits, bits, static_cast<int32_t>(count * sizeof(T) / 2));
}

// These two take `count` lanes out of twice as many.
__aicore__ inline void evenLanes(const LocalTensor<int32_t>& dst, const LocalTensor<int32_t>& src, int32_t count,
                                 uint8_t pattern = 1) {
  uint64_t taken = 0;
  GatherMask(dst, src, pattern, true, static_cast<uint32_t>(2 * count), GatherMaskParams(1, 1, 8, 0), taken);
}
__aicore__ inline void oddLanes(const LocalTensor<int32_t>& dst, const LocalTensor<int32_t>& src, int32_t count) {
  evenLanes(dst, src, count, 2);
}

template <class T> __aicore__ inline T firstLane(const LocalTensor<T>& src) {
  handOver<HardEvent::V_S>();
  const T value = src.GetValue(0);
  handOver<HardEvent::S_V>();
  return value;
}

// The copy of a tile to the chip. Rows with no gap on either side go as one.
__aicore__ inline DataCopyExtParams inwards(int64_t size, int64_t rows, int64_t columns, int64_t stride,
                                            int64_t pitch) {
  if (rows == 1 || (stride == columns && pitch == columns)) {
    return DataCopyExtParams(1, static_cast<uint32_t>(rows * columns * size), 0, 0, 0);
  }
  return DataCopyExtParams(static_cast<uint16_t>(rows), static_cast<uint32_t>(columns * size),
                           static_cast<uint32_t>((stride - columns) * size),
                           static_cast<uint32_t>((pitch - columns) * size / blockBytes), 0);
}

// How many rows one copy can take. Its gap between them has 32 bits and no sign.
__aicore__ inline int64_t rowsPerCopy(int64_t size, int64_t rows, int64_t columns, int64_t stride) {
  return stride >= columns && (stride - columns) * size <= 0xffffffffLL ? rows : 1;
}

template <class T>
__aicore__ inline void readTile(const LocalTensor<T>& dst, GM_ADDR base, int64_t offset, int64_t rows, int64_t stride,
                                int64_t columns, int64_t pitch) {
  const int64_t each = rowsPerCopy(sizeof(T), rows, columns, stride);
  const DataCopyExtParams in = inwards(sizeof(T), each, columns, stride, pitch);
  for (int64_t row = 0; row < rows; row += each) {
    DataCopyPad(dst[row * pitch], globalAt<T>(base, offset + row * stride), in, DataCopyPadExtParams<T>());
  }
}

template <class T>
__aicore__ inline void writeTile(const LocalTensor<T>& src, GM_ADDR base, int64_t offset, int64_t rows, int64_t stride,
                                 int64_t columns, int64_t pitch) {
  const int64_t each = rowsPerCopy(sizeof(T), rows, columns, stride);
  const DataCopyExtParams in = inwards(sizeof(T), each, columns, stride, pitch);
  const DataCopyExtParams out(in.blockCount, in.blockLen, in.dstStride, in.srcStride, 0);
  for (int64_t row = 0; row < rows; row += each) {
    DataCopyPad(globalAt<T>(base, offset + row * stride), src[row * pitch], out);
  }
}

// The lanes between a column's elements as a copy has them on chip: unless they are adjacent, each takes a block.
// An int64 takes two, so that each of its halves has one.
__aicore__ inline int32_t spacing(int64_t size, int64_t rows, int64_t stride) {
  return rows == 1 || stride == 1 ? 1 : blockBytes / smaller(size, 4);
}

template <class T>
__aicore__ inline void readColumn(const LocalTensor<T>& dst, GM_ADDR base, int64_t offset, int64_t rows,
                                  int64_t stride) {
  readTile(dst, base, offset, rows, stride, 1, spacing(sizeof(T), rows, stride));
}

template <class T>
__aicore__ inline void writeColumn(const LocalTensor<T>& src, GM_ADDR base, int64_t offset, int64_t rows,
                                   int64_t stride) {
  writeTile(src, base, offset, rows, stride, 1, spacing(sizeof(T), rows, stride));
}

template <class T>
__aicore__ inline void packColumn(const LocalTensor<T>& dst, const LocalTensor<int32_t>& offsets,
                                  const LocalTensor<T>& src, int32_t rows, int32_t apart) {
  if (apart == 1) return copyLanes(dst, src, rows);
  handOver<HardEvent::V_S>();  // The scalar unit writes the first indices.
  CreateVecIndex(offsets, static_cast<int32_t>(0), static_cast<uint32_t>(rows));
  PipeBarrier<PIPE_V>();
  Muls(offsets, offsets, static_cast<int32_t>(apart * sizeof(T)), rows);
  PipeBarrier<PIPE_V>();
  Gather(dst, src, offsets.ReinterpretCast<uint32_t>(), 0, static_cast<uint32_t>(rows));
}

template <class T>
__aicore__ inline void unpackColumn(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t rows, int32_t apart) {
  if (apart == 1) return copyLanes(dst, src, rows);
  const uint16_t blocks = apart * sizeof(T) / blockBytes;
  Brcb(dst, src, static_cast<uint8_t>(divideUp(rows, 8)), BrcbRepeatParams(blocks, blocks * 8));
}

// Fills each row of a tile with its element of a column.
template <class T>
__aicore__ inline void spreadColumn(const LocalTensor<T>& dst, const LocalTensor<T>& blocks, const LocalTensor<T>& src,
                                    int64_t rows, int64_t columns, int64_t pitch) {
  unpackColumn(blocks, src, rows, blockLanes);
  PipeBarrier<PIPE_V>();
  const int64_t whole = columns / repeatLanes, rest = columns % repeatLanes;
  if (rows > whole && rows > 1) {
    const CopyRepeatParams downwards(1, 0, static_cast<uint16_t>(pitch / blockLanes), 1);
    for (int64_t lane = 0; lane < columns; lane += repeatLanes) {
      const uint64_t mask = smaller(repeatLanes, columns - lane);
      Copy(dst[lane], blocks, mask, static_cast<uint8_t>(rows), downwards);
    }
    return;
  }
  const CopyRepeatParams along(1, 0, 8, 0);
  for (int64_t row = 0; row < rows; ++row) {
    const LocalTensor<T> block = blocks[row * blockLanes];
    if (whole) Copy(dst[row * pitch], block, static_cast<uint64_t>(repeatLanes), static_cast<uint8_t>(whole), along);
    if (rest) Copy(dst[row * pitch + whole * repeatLanes], block, static_cast<uint64_t>(rest), 1, along);
  }
}

// These two copy the first row of a value over the others, unless it varies from row to row.
template <class T>
__aicore__ inline void repeatRow(const LocalTensor<T>& tile, bool varies, int64_t rows, int64_t pitch) {
  for (int64_t done = 1; done < rows && !varies; done *= 2) {
    copyLanes(tile[done * pitch], tile, smaller(done, rows - done) * pitch);
    PipeBarrier<PIPE_V>();
  }
}

template <class T>
__aicore__ inline void repeatLane(const LocalTensor<T>& column, const LocalTensor<T>& blocks, bool varies,
                                  int64_t rows) {
  if (rows > 1 && !varies) spreadColumn(column, blocks, column, 1, rows, 0);
}
