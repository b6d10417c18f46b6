// Numbers the lanes of a tile, and moves elements between lanes. Barriers before and after a call are the caller's.

// `ramp` holds the numbers below `laneGroup`. Doubling it takes a few instructions, where CreateVecIndex takes one for
// every 64 lanes and makes the scalar unit wait.
__aicore__ inline void fillIota(const LocalTensor<int32_t>& dst, const LocalTensor<int32_t>& ramp, int64_t first,
                                int64_t rows, int64_t rowStep, int64_t columns, int64_t step, int64_t pitch) {
  const int32_t lanes = smaller(columns, laneGroup);
  Muls(dst, ramp, static_cast<int32_t>(step), lanes);
  PipeBarrier<PIPE_V>();
  Adds(dst, dst, static_cast<int32_t>(first), lanes);
  for (int64_t done = laneGroup; done < columns; done *= 2) {
    PipeBarrier<PIPE_V>();
    Adds(dst[done], dst, static_cast<int32_t>(done * step), static_cast<int32_t>(smaller(done, columns - done)));
  }
  for (int64_t done = 1; done < rows; done *= 2) {
    PipeBarrier<PIPE_V>();
    const int32_t count = (smaller(done, rows - done) - 1) * pitch + columns;
    Adds(dst[done * pitch], dst, static_cast<int32_t>(done * rowStep), count);
  }
}

// Swaps the two axes of `lines` runs of `length` elements. Both pitches are multiples of 16, and so is the room for
// either side's lines, since one repeat turns a block from each of 16 lines.
template <class T>
__aicore__ inline void transposeTile(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t lines,
                                     int64_t length, int64_t srcPitch, int64_t dstPitch) {
  constexpr int64_t side = 16, perBlock = blockBytes / sizeof(T), blocksPerSide = side / perBlock;
  const int64_t down = divideUp(lines, side), along = divideUp(length, perBlock);
  const bool repeatsDown = down > along;
  const uint8_t repeats = repeatsDown ? down : along;
  // A single repeat would start one stride in.
  const uint16_t dstStride = repeats == 1 ? 0 : repeatsDown ? blocksPerSide : dstPitch;
  const uint16_t srcStride = repeats == 1 ? 0 : repeatsDown ? blocksPerSide * srcPitch : 1;
  for (int64_t step = 0; step < smaller(down, along); ++step) {
    const int64_t line = repeatsDown ? 0 : step * side, lane = repeatsDown ? step * perBlock : 0;
    LocalTensor<T> from[side], to[side];
    for (int64_t block = 0; block < side; ++block) {
      from[block] = src[(line + block) * srcPitch + lane];
      to[block] = dst[(lane + block / blocksPerSide) * dstPitch + line + block % blocksPerSide * perBlock];
    }
    TransDataTo5HD<T>(to, from, TransDataTo5HDParams(false, false, repeats, dstStride, srcStride));
  }
}

// The instruction does not take bfloat16.
__aicore__ inline void transposeTile(const LocalTensor<bfloat16_t>& dst, const LocalTensor<bfloat16_t>& src,
                                     int64_t lines, int64_t length, int64_t srcPitch, int64_t dstPitch) {
  transposeTile(dst.ReinterpretCast<half>(), src.ReinterpretCast<half>(), lines, length, srcPitch, dstPitch);
}
