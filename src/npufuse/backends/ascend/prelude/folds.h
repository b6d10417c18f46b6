// Reductions. Each adds one half to the other, again and again: sums are pairwise, and no padding lane takes part.

enum class Folding { sum, max, min };

template <Folding kind, class... Extent>
__aicore__ inline void foldInto(const LocalTensor<float>& dst, const LocalTensor<float>& src, Extent... extent) {
  if constexpr (kind == Folding::sum) Add(dst, dst, src, extent...);
  if constexpr (kind == Folding::max) Max(dst, dst, src, extent...);
  if constexpr (kind == Folding::min) Min(dst, dst, src, extent...);
}

// Leaves the result in the first row.
template <Folding kind> __aicore__ inline void foldRows(const LocalTensor<float>& tile, int64_t rows, int64_t pitch) {
  while (rows > 1) {
    const int64_t kept = divideUp(rows, 2);
    foldInto<kind>(tile, tile[kept * pitch], static_cast<int32_t>((rows - kept) * pitch));
    PipeBarrier<PIPE_V>();
    rows = kept;
  }
}

template <Folding kind>
__aicore__ inline void foldLanes(const LocalTensor<float>& column, const LocalTensor<float>& tile, int32_t rows,
                                 int64_t columns, int64_t pitch) {
  const int32_t stride = pitch / blockLanes;
  while (columns > repeatLanes) {
    const int64_t kept = roundUp(divideUp(columns, 2), repeatLanes), moved = columns - kept;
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
  const int32_t mask = columns;
  constexpr ReduceOrder order = ReduceOrder::ORDER_ONLY_VALUE;
  if constexpr (kind == Folding::sum) WholeReduceSum(column, tile, mask, rows, 1, 1, stride);
  if constexpr (kind == Folding::max) WholeReduceMax(column, tile, mask, rows, 1, 1, stride, order);
  if constexpr (kind == Folding::min) WholeReduceMin(column, tile, mask, rows, 1, 1, stride, order);
  PipeBarrier<PIPE_V>();
}

// The lanes that the result of a reduction takes in this visit.
template <int rank> __aicore__ inline int32_t resultLanes(const TileWalk<rank>& walk, const Visit<rank>& visit, int64_t kept) {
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

// Folds a tile, which is lost, into a running result. A core that has only part of the job leaves its last result in
// the workspace.
template <Folding kind, int rank>
__aicore__ inline void accumulate(const LocalTensor<float>& result, const LocalTensor<float>& tile,
                                  const LocalTensor<float>& column, const TileWalk<rank>& walk,
                                  const Visit<rank>& visit, int64_t kept, GM_ADDR workspace, int64_t reduction) {
  const bool alongLanes = walk.axes[rank - 1].reduced;
  if (!(kept & walk.rowAxis)) foldRows<kind>(tile, visit.rows, walk.pitch);
  if (alongLanes) foldLanes<kind>(column, tile, walk.height(visit, kept), visit.columns, walk.pitch);
  const LocalTensor<float>& folded = alongLanes ? column : tile;
  const int32_t lanes = resultLanes(walk, visit, kept);
  if (!visit.first) {
    foldInto<kind>(result, folded, lanes);
  } else if (kind == Folding::sum) {
    Adds(result, folded, 0.0f, lanes);  // A sum starts from +0, so it is never -0.
  } else {
    copyLanes(result, folded, lanes);
  }
  if (walk.partials && visit.last) {
    handOver<HardEvent::V_MTE3>();
    writeTile(result, workspace, firstSlot(walk, visit, reduction) + walk.part * slotLanes(walk), 1, 0, lanes, 0);
    handOver<HardEvent::MTE3_V>();
  }
}

// Folds the partial results of an earlier launch. Every core does so in the same order, and gets the same bits.
template <Folding kind, int rank>
__aicore__ inline void mergePartials(const LocalTensor<float>& result, const LocalTensor<float>& tile,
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
