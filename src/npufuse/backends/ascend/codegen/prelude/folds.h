// Reductions. Each folds blocks, or adds one half to the other, again and again: sums are pairwise, and no
// padding lane takes part.

enum class Folding { sum, max, min };

template <Folding kind, class T, class... Extent>
__aicore__ inline void foldInto(const LocalTensor<T>& dst, const LocalTensor<T>& src, Extent... extent) {
  if constexpr (kind == Folding::sum) Add(dst, dst, src, extent...);
  if constexpr (kind == Folding::max) Max(dst, dst, src, extent...);
  if constexpr (kind == Folding::min) Min(dst, dst, src, extent...);
}

// Leaves the result in the first row.
template <Folding kind, class T>
__aicore__ inline void foldRows(const LocalTensor<T>& tile, int64_t rows, int64_t pitch) {
  while (rows > 1) {
    const int64_t kept = divideUp(rows, 2);
    foldInto<kind>(tile, tile[kept * pitch], static_cast<int32_t>((rows - kept) * pitch));
    PipeBarrier<PIPE_V>();
    rows = kept;
  }
}

// Folds each row until it has at most `width` lanes, and gives their number.
template <Folding kind, class T>
__aicore__ inline int32_t narrowRows(const LocalTensor<T>& tile, int32_t rows, int64_t columns, int64_t pitch,
                                     int64_t width) {
  const int32_t stride = pitch / blockLanes;
  while (columns > width) {
    const int64_t kept = roundUp(divideUp(columns, 2), columns > repeatLanes ? repeatLanes : blockLanes);
    const int64_t moved = columns - kept;
    if (stride <= longestRepeatStride && rows * repeatLanes > moved) {
      const BinaryRepeatParams downwards(1, 1, 1, stride, stride, stride);
      for (int64_t lane = 0; lane < moved; lane += repeatLanes) {
        const uint64_t mask = smaller(repeatLanes, moved - lane);
        foldInto<kind>(tile[lane], tile[kept + lane], mask, static_cast<uint8_t>(rows), downwards);
      }
    } else {
      for (int64_t row = 0; row < rows; ++row) {
        foldInto<kind>(tile[row * pitch], tile[row * pitch + kept], static_cast<int32_t>(moved));
      }
    }
    PipeBarrier<PIPE_V>();
    columns = kept;
  }
  return columns;
}

// Leaves one lane for each block of 8. Both strides are in blocks.
template <Folding kind>
__aicore__ inline void foldBlocks(const LocalTensor<float>& dst, const LocalTensor<float>& src, int32_t repeats,
                                  int32_t mask = repeatLanes, int32_t dstStride = 1, int32_t srcStride = 8) {
  if constexpr (kind == Folding::sum) BlockReduceSum(dst, src, repeats, mask, dstStride, 1, srcStride);
  if constexpr (kind == Folding::max) BlockReduceMax(dst, src, repeats, mask, dstStride, 1, srcStride);
  if constexpr (kind == Folding::min) BlockReduceMin(dst, src, repeats, mask, dstStride, 1, srcStride);
}

// Folds each block of a tile into `scratch`, whose rows then lie `narrow` lanes apart.
template <Folding kind>
__aicore__ inline void foldTileBlocks(const LocalTensor<float>& scratch, const LocalTensor<float>& tile, int32_t rows,
                                      int64_t columns, int64_t pitch, int64_t narrow) {
  const int64_t whole = columns / repeatLanes, rest = columns % repeatLanes;
  const bool isDense = !rest && (pitch == columns || rows == 1), byRows = !isDense && rows < whole;
  if (isDense) foldBlocks<kind>(scratch, tile, rows * whole);
  for (int64_t row = 0; byRows && row < rows; ++row) foldBlocks<kind>(scratch[row * narrow], tile[row * pitch], whole);
  for (int64_t lane = isDense || byRows ? whole * repeatLanes : 0; lane < columns; lane += repeatLanes) {
    foldBlocks<kind>(scratch[lane / blockLanes], tile[lane], rows, smaller(repeatLanes, columns - lane),
                     narrow / blockLanes, pitch / blockLanes);
  }
  PipeBarrier<PIPE_V>();
}

// Leaves each row's result in `column`. The tile stays as it is, and `scratch` is a quarter of its size.
template <Folding kind>
__aicore__ inline void foldLanes(const LocalTensor<float>& scratch, const LocalTensor<float>& column,
                                 LocalTensor<float> tile, int32_t rows, int64_t columns, int64_t pitch) {
  // Only dense rows can be folded a second time, over their own memory.
  for (bool isFirst = true; columns > repeatLanes && (isFirst || columns % repeatLanes == 0); isFirst = false) {
    const int64_t narrow = divideUp(columns, repeatLanes) * blockLanes;
    foldTileBlocks<kind>(scratch, tile, rows, columns, pitch, narrow);
    tile = scratch;
    columns = divideUp(columns, blockLanes);
    pitch = narrow;
  }
  const int32_t mask = narrowRows<kind>(tile, rows, columns, pitch, repeatLanes), stride = pitch / blockLanes;
  constexpr ReduceOrder order = ReduceOrder::ORDER_ONLY_VALUE;
  if constexpr (kind == Folding::sum) WholeReduceSum(column, tile, mask, rows, 1, 1, stride);
  if constexpr (kind == Folding::max) WholeReduceMax(column, tile, mask, rows, 1, 1, stride, order);
  if constexpr (kind == Folding::min) WholeReduceMin(column, tile, mask, rows, 1, 1, stride, order);
  PipeBarrier<PIPE_V>();
}

// Folds a column's lanes into its first.
template <Folding kind>
__aicore__ inline void foldColumn(const LocalTensor<float>& scratch, const LocalTensor<float>& column, int64_t rows) {
  if (rows > 1) foldLanes<kind>(scratch, column, column, 1, rows, laneGroup);
}

// Whether any lane is NaN or at least `bound`. The scalar unit has to wait for the answer.
__aicore__ inline bool anyReaches(const LocalTensor<float>& scratch, const LocalTensor<float>& column,
                                  const LocalTensor<float>& tile, float bound, int32_t rows, int64_t columns,
                                  int64_t pitch) {
  foldLanes<Folding::max>(scratch, column, tile, rows, columns, pitch);
  foldColumn<Folding::max>(scratch, column, rows);
  // As bits, which need no comparison with a NaN. No lane is negative, but a NaN may have its sign set.
  return firstLane(column.ReinterpretCast<uint32_t>()) >= bitsOfFloat(bound);
}

// No instruction reduces integers, so the last block of each row is folded by pairing even lanes with odd ones.
template <Folding kind>
__aicore__ inline void foldLanes(int32_t rows, int64_t columns, int64_t pitch, const LocalTensor<int32_t>& column,
                                 const LocalTensor<int32_t>& tile, const LocalTensor<int32_t>& blocks,
                                 const LocalTensor<int32_t>& spare) {
  constexpr int32_t identity = kind == Folding::sum ? 0 : kind == Folding::min ? 0x7fffffff : -0x7fffffff - 1;
  const uint64_t mask = narrowRows<kind>(tile, rows, columns, pitch, blockLanes);
  Duplicate(blocks, identity, static_cast<int32_t>(rows * blockLanes));
  PipeBarrier<PIPE_V>();
  Copy(blocks, tile, mask, static_cast<uint8_t>(rows), CopyRepeatParams(1, 1, 1, pitch / blockLanes));
  for (int32_t lanes = rows * blockLanes / 2; lanes >= rows; lanes /= 2) {
    PipeBarrier<PIPE_V>();
    evenLanes(spare, blocks, lanes);
    oddLanes(tile, blocks, lanes);
    PipeBarrier<PIPE_V>();
    foldInto<kind>(spare, tile, lanes);
    PipeBarrier<PIPE_V>();
    copyLanes(lanes == rows ? column : blocks, spare, lanes);
  }
  PipeBarrier<PIPE_V>();
}

// The lanes that the result of a reduction takes in this visit.
template <int rank>
__aicore__ inline int32_t resultLanes(const TileWalk<rank>& walk, const Visit<rank>& visit, int64_t kept) {
  const int64_t rows = walk.height(visit, kept);
  return walk.axes[rank - 1].reduced ? rows : (rows - 1) * walk.pitch + visit.columns;
}

// The workspace has a slot for each reduction, job and part. Slots are multiples of 512 bytes, so cores share no block.
template <int rank> __aicore__ inline int64_t slotLanes(const TileWalk<rank>& walk) {
  return roundUp(walk.axes[rank - 1].reduced ? walk.rows : walk.pitch, laneGroup);
}

template <int rank>
__aicore__ inline int64_t firstSlot(const TileWalk<rank>& walk, const Visit<rank>& visit, int64_t reduction) {
  return (reduction * walk.jobs + visit.job) * walk.partials * slotLanes(walk);
}

// These three fold a tile along the reduced axes. The first, for a column reduction, leaves its result in the tile.
template <Folding kind, int rank, class T>
__aicore__ inline void foldReducedRows(const TileWalk<rank>& walk, const Visit<rank>& visit, int64_t kept,
                                       const LocalTensor<T>& tile) {
  if (!(kept & walk.rowAxis)) foldRows<kind>(tile, visit.rows, walk.pitch);
}

template <Folding kind, int rank>
__aicore__ inline void foldFloats(const TileWalk<rank>& walk, const Visit<rank>& visit, int64_t kept,
                                  const LocalTensor<float>& scratch, const LocalTensor<float>& column,
                                  const LocalTensor<float>& tile) {
  foldLanes<kind>(scratch, column, tile, visit.rows, visit.columns, walk.pitch);
  if (!(kept & walk.rowAxis)) foldColumn<kind>(scratch, column, visit.rows);
}

template <Folding kind, int rank>
__aicore__ inline void foldIntegers(const TileWalk<rank>& walk, const Visit<rank>& visit, int64_t kept,
                                    const LocalTensor<int32_t>& column, const LocalTensor<int32_t>& tile,
                                    const LocalTensor<int32_t>& blocks, const LocalTensor<int32_t>& spare) {
  foldReducedRows<kind>(walk, visit, kept, tile);
  foldLanes<kind>(walk.height(visit, kept), visit.columns, walk.pitch, column, tile, blocks, spare);
}

template <Folding kind, int rank, class T>
__aicore__ inline void accumulate(const LocalTensor<T>& result, const LocalTensor<T>& term, const Visit<rank>& visit,
                                  int32_t lanes) {
  if (visit.first) return copyLanes(result, term, lanes);
  foldInto<kind>(result, term, lanes);
}

// Kahan's summation. Without it, the equal terms of a constant tensor would round the same way at every sweep.
template <int rank>
__aicore__ inline void accumulateSum(const LocalTensor<float>& sum, const LocalTensor<float>& excess,
                                     const LocalTensor<uint8_t>& isFinite, const LocalTensor<float>& term,
                                     const Visit<rank>& visit, int32_t lanes) {
  if (visit.first) {
    Adds(sum, term, 0.0f, lanes);  // A sum starts from +0, so it is never -0.
    if (!visit.last) Duplicate(excess, 0.0f, lanes);
    return;
  }
  Sub(term, term, excess, lanes);
  PipeBarrier<PIPE_V>();
  copyLanes(excess, sum, lanes);
  PipeBarrier<PIPE_V>();
  Add(sum, sum, term, lanes);
  PipeBarrier<PIPE_V>();
  Sub(excess, sum, excess, lanes);
  PipeBarrier<PIPE_V>();
  Sub(excess, excess, term, lanes);
  PipeBarrier<PIPE_V>();
  Abs(term, excess, lanes);
  PipeBarrier<PIPE_V>();
  CompareScalar(isFinite, term, floatWithBits(0x7f800000), CMPMODE::LT, roundUp(lanes, laneGroup));
  PipeBarrier<PIPE_V>();
  Select(excess, isFinite, excess, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, lanes);
}

// A core that has only part of a job leaves its result in the workspace.
template <int rank, class T>
__aicore__ inline void sharePartial(const LocalTensor<T>& result, const TileWalk<rank>& walk,
                                    const Visit<rank>& visit, int64_t kept, GM_ADDR workspace, int64_t reduction) {
  if (!walk.partials || !visit.last) return;
  const int64_t slot = firstSlot(walk, visit, reduction) + walk.part * slotLanes(walk);
  handOver<HardEvent::V_MTE3>();
  writeTile(result, workspace, slot, 1, 0, resultLanes(walk, visit, kept), 0);
  handOver<HardEvent::MTE3_V>();
}

// Folds the partial results of an earlier launch. Every core does so in the same order, and gets the same bits.
template <Folding kind, int rank, class T>
__aicore__ inline void mergePartials(const LocalTensor<T>& result, const LocalTensor<T>& tile,
                                     const TileWalk<rank>& walk, const Visit<rank>& visit, int64_t kept,
                                     GM_ADDR workspace, int64_t reduction) {
  const int32_t lanes = resultLanes(walk, visit, kept);
  const int64_t pitch = roundUp(lanes, blockLanes);
  handOver<HardEvent::V_MTE2>();
  readTile(tile, workspace, firstSlot(walk, visit, reduction), walk.partials, slotLanes(walk), lanes, pitch);
  handOver<HardEvent::MTE2_V>();
  foldRows<kind>(tile, walk.partials, pitch);
  copyLanes(result, tile, lanes);
}

// Adds a tile to the sums of its run. The run's last job folds them into the run's own row of `partialRows`.
template <int rank>
__aicore__ inline void addToColumnSums(const LocalTensor<float>& sums, const LocalTensor<float>& terms,
                                       const TileWalk<rank>& walk, const Visit<rank>& visit, GM_ADDR partialRows) {
  const int64_t run = ((visit.job + 1) * walk.runs - 1) / walk.jobs;
  if (visit.job == run * walk.jobs / walk.runs) {
    Duplicate(sums, 0.0f, static_cast<int32_t>(walk.rows * walk.pitch));
    PipeBarrier<PIPE_V>();
  }
  Add(sums, sums, terms, static_cast<int32_t>((visit.rows - 1) * walk.pitch + visit.columns));
  if (visit.job + 1 < (run + 1) * walk.jobs / walk.runs) return;
  PipeBarrier<PIPE_V>();
  foldRows<Folding::sum>(sums, walk.rows, walk.pitch);
  const int64_t offset = run * roundUp(walk.axes[rank - 1].size, laneGroup) + visit.origin[rank - 1];
  handOver<HardEvent::V_MTE3>();
  writeTile(sums, partialRows, offset, 1, 0, visit.columns, 0);
  handOver<HardEvent::MTE3_V>();
}
