// The cube core's part of a cube kernel, and how it hands tiles of the product to its two vector cores.
//
// A product reaches a vector core only through global memory. Each block has two slots there, so the cube core fills
// one while the vector cores read the other. A slot has its own pair of flags, since flags may overtake each other.

constexpr int64_t tileSide = 128, tileDepth = 128, tileSlots = 2;
constexpr int64_t fractalSide = 16, fractalElements = fractalSide * fractalSide;
constexpr uint16_t filledFlags = 0, emptiedFlags = tileSlots;

// Gives a block its run of tiles. Its three cores walk the same ones.
template <int rank> __aicore__ inline void takeTiles(TileWalk<rank>& walk, int64_t block) {
  walk.firstJob = block * walk.jobs / GetBlockNum();
  walk.visits = (block + 1) * walk.jobs / GetBlockNum() - walk.firstJob;
  walk.ownSweeps = 1;
}

// Where a block's tile lies in the workspace, in elements.
__aicore__ inline int64_t slotOffset(int64_t block, int64_t number) {
  return (block * tileSlots + number % tileSlots) * tileSide * tileSide;
}

__aicore__ inline void awaitTile(int64_t number) {
  CrossCoreWaitFlag(static_cast<uint16_t>(filledFlags + number % tileSlots));
}

// Takes effect once the copies from the slot that were issued so far have finished.
__aicore__ inline void releaseTile(int64_t number) {
  CrossCoreSetFlag<2, PIPE_MTE2>(static_cast<uint16_t>(emptiedFlags + number % tileSlots));
}

__aicore__ inline void awaitRelease(int64_t number) {
  CrossCoreWaitFlag(static_cast<uint16_t>(emptiedFlags + number % tileSlots));
}

// A factor's way from global memory through L1 into L0. Its *lines* are the rows of the left factor, or the columns of
// the right one. With `denseLines` the elements of a line are adjacent in memory; otherwise neighbouring lines are.
template <class T, TPosition outer, TPosition inner, bool denseLines> struct FactorPath {
  TQue<outer, 1> strips;
  TQue<inner, 1> fractals;

  __aicore__ inline void open(TPipe& pipe) {
    pipe.InitBuffer(strips, 2, tileSide * tileDepth * sizeof(T));
    pipe.InitBuffer(fractals, 2, tileSide * tileDepth * sizeof(T));
  }

  // Gives the factor in L0, and the caller frees it. `pitch` is the elements between the runs that are dense.
  __aicore__ inline LocalTensor<T> fetch(GM_ADDR matrix, int64_t pitch, int64_t firstLine, int64_t lines,
                                         int64_t start, int64_t depth) {
    const int64_t runs = denseLines ? lines : depth, length = denseLines ? depth : lines;
    const int64_t offset = denseLines ? firstLine * pitch + start : start * pitch + firstLine;
    LocalTensor<T> source = strips.template AllocTensor<T>();
    DataCopy(source, globalAt<T>(matrix, offset),
             Nd2NzParams(1, static_cast<uint16_t>(runs), static_cast<uint16_t>(length), 0,
                         static_cast<uint16_t>(pitch), static_cast<uint16_t>(roundUp(runs, fractalSide)), 1, 0));
    strips.EnQue(source);
    source = strips.template DeQue<T>();

    // L0A has its fractals in order of line and then depth, and L0B the other way round. Within a fractal, both want
    // the elements of a line adjacent.
    constexpr bool isLeft = inner == TPosition::A2, keepsOrder = isLeft != denseLines;
    const int64_t major = divideUp(isLeft ? lines : depth, fractalSide);
    const int64_t minor = divideUp(isLeft ? depth : lines, fractalSide);
    const LoadData2DParams row(0, static_cast<uint8_t>(minor), static_cast<uint16_t>(keepsOrder ? 1 : major), 0, 0,
                               !denseLines, 0);
    const LocalTensor<T> target = fractals.template AllocTensor<T>();
    for (int64_t index = 0; index < major; ++index) {
      const int64_t first = keepsOrder ? index * minor : index;
      LoadData(target[index * minor * fractalElements], source[first * fractalElements], row);
    }
    strips.FreeTensor(source);
    fractals.EnQue(target);
    return fractals.template DeQue<T>();
  }
};

// Multiplies factors of type T, sums in float, and leaves tiles of type Result in the workspace.
template <class T, class Result, QuantMode_t conversion, bool denseLeftRows, bool denseRightColumns> struct Cube {
  FactorPath<T, TPosition::A1, TPosition::A2, denseLeftRows> left;
  FactorPath<T, TPosition::B1, TPosition::B2, denseRightColumns> right;
  TQue<TPosition::CO1, 1> products;

  __aicore__ inline void open(TPipe& pipe) {
    left.open(pipe);
    right.open(pipe);
    pipe.InitBuffer(products, 2, tileSide * tileSide * sizeof(float));
  }

  template <int rank>
  __aicore__ inline void multiply(const Visit<rank>& tile, GM_ADDR leftMatrix, int64_t leftPitch, GM_ADDR rightMatrix,
                                  int64_t rightPitch, int64_t depth) {
    // With one row, Mmad would read L0A in another layout. The second row is never stored.
    const uint16_t m = static_cast<uint16_t>(tile.rows > 1 ? tile.rows : 2), n = static_cast<uint16_t>(tile.columns);
    const LocalTensor<float> sums = products.template AllocTensor<float>();
    for (int64_t start = 0; start < depth; start += tileDepth) {
      const int64_t k = smaller(tileDepth, depth - start);
      LocalTensor<T> a = left.fetch(leftMatrix, leftPitch, tile.origin[rank - 2], tile.rows, start, k);
      LocalTensor<T> b = right.fetch(rightMatrix, rightPitch, tile.origin[rank - 1], tile.columns, start, k);
      Mmad(sums, a, b, MmadParams(m, n, static_cast<uint16_t>(k), 0, false, start == 0));
      // The hardware orders larger products by itself.
      if (m / fractalSide * (n / fractalSide) < 10) PipeBarrier<PIPE_M>();
      left.fractals.FreeTensor(a);
      right.fractals.FreeTensor(b);
    }
    products.EnQue(sums);
  }

  template <int rank> __aicore__ inline void publish(const Visit<rank>& tile, GM_ADDR workspace, int64_t number) {
    if (number >= tileSlots) awaitRelease(number - tileSlots);
    LocalTensor<float> sums = products.template DeQue<float>();
    FixpipeParamsV220 layout(static_cast<uint16_t>(tile.columns), static_cast<uint16_t>(tile.rows),
                             static_cast<uint16_t>(roundUp(tile.rows, fractalSide)), tileSide, false);
    layout.quantPre = conversion;
    Fixpipe(globalAt<Result>(workspace, slotOffset(GetBlockIdx(), number)), sums, layout);
    products.FreeTensor(sums);
    CrossCoreSetFlag<2, PIPE_FIX>(static_cast<uint16_t>(filledFlags + number % tileSlots));
  }

  // A flag that nobody waits for would leak into the next kernel.
  __aicore__ inline void close(int64_t tiles) {
    for (int64_t number = tiles - smaller(tiles, tileSlots); number < tiles; ++number) awaitRelease(number);
  }
};
