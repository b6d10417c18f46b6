// Ascend C's element types, enumerations and parameter structures. Fields have the device's widths.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

// The 16-bit floats only store and convert: the scalar unit does no arithmetic in them.
struct half {
  uint16_t bits;
  half() = default;
  half(float value);
  explicit operator float() const;
};

struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  bfloat16_t(float value);
  explicit operator float() const;
};

#pragma GCC visibility pop

// A further pipe goes before PIPE_ALL, which also sizes the runtime's tables.
enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_MTE1, PIPE_M, PIPE_FIX, PIPE_ALL };

enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };

enum QuantMode_t { NoQuant, F322F16, F322BF16 };

namespace AscendC {

using TEventID = int8_t;

// The pipe that sets the flag is in the high four bits, and the one that waits in the low four.
enum class HardEvent : uint8_t {
  S_V = PIPE_S << 4 | PIPE_V,
  S_MTE2 = PIPE_S << 4 | PIPE_MTE2,
  S_MTE3 = PIPE_S << 4 | PIPE_MTE3,
  V_S = PIPE_V << 4 | PIPE_S,
  V_MTE2 = PIPE_V << 4 | PIPE_MTE2,
  V_MTE3 = PIPE_V << 4 | PIPE_MTE3,
  MTE2_S = PIPE_MTE2 << 4 | PIPE_S,
  MTE2_V = PIPE_MTE2 << 4 | PIPE_V,
  MTE2_MTE3 = PIPE_MTE2 << 4 | PIPE_MTE3,
  MTE3_S = PIPE_MTE3 << 4 | PIPE_S,
  MTE3_V = PIPE_MTE3 << 4 | PIPE_V,
  MTE3_MTE2 = PIPE_MTE3 << 4 | PIPE_MTE2,
  MTE2_MTE1 = PIPE_MTE2 << 4 | PIPE_MTE1,
  MTE1_MTE2 = PIPE_MTE1 << 4 | PIPE_MTE2,
  MTE1_M = PIPE_MTE1 << 4 | PIPE_M,
  M_MTE1 = PIPE_M << 4 | PIPE_MTE1,
  M_FIX = PIPE_M << 4 | PIPE_FIX,
  FIX_M = PIPE_FIX << 4 | PIPE_M,
  FIX_MTE2 = PIPE_FIX << 4 | PIPE_MTE2,
  MTE2_FIX = PIPE_MTE2 << 4 | PIPE_FIX,
};

enum class TPosition { VECIN, VECOUT, VECCALC, A1, B1, A2, B2, CO1 };
using QuePosition = TPosition;

enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };
enum class CMPMODE { LT, GT, EQ, LE, GE, NE };
enum class SELMODE { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_ONLY_VALUE };

struct UnaryRepeatParams {
  uint16_t dstBlkStride = 1, srcBlkStride = 1;
  uint8_t dstRepStride = 8, srcRepStride = 8;
  UnaryRepeatParams() = default;
  UnaryRepeatParams(uint16_t dstBlk, uint16_t srcBlk, uint8_t dstRep, uint8_t srcRep)
      : dstBlkStride(dstBlk), srcBlkStride(srcBlk), dstRepStride(dstRep), srcRepStride(srcRep) {}
};

struct BinaryRepeatParams {
  uint8_t dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
  uint8_t dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
  BinaryRepeatParams() = default;
  BinaryRepeatParams(uint8_t dstBlk, uint8_t src0Blk, uint8_t src1Blk, uint8_t dstRep, uint8_t src0Rep, uint8_t src1Rep)
      : dstBlkStride(dstBlk), src0BlkStride(src0Blk), src1BlkStride(src1Blk),
        dstRepStride(dstRep), src0RepStride(src0Rep), src1RepStride(src1Rep) {}
};

struct BrcbRepeatParams {
  uint16_t dstBlkStride = 1, dstRepStride = 8;
  BrcbRepeatParams() = default;
  BrcbRepeatParams(uint16_t dstBlk, uint16_t dstRep) : dstBlkStride(dstBlk), dstRepStride(dstRep) {}
};

struct GatherMaskParams {
  uint8_t src0BlockStride;
  uint16_t repeatTimes, src0RepeatStride;
  uint8_t src1RepeatStride;
  GatherMaskParams(uint8_t srcBlk, uint16_t repeats, uint16_t srcRep, uint8_t patternRep)
      : src0BlockStride(srcBlk), repeatTimes(repeats), src0RepeatStride(srcRep), src1RepeatStride(patternRep) {}
};

// The two halves matter only for 8-bit types, which are not modelled.
struct TransDataTo5HDParams {
  bool dstHighHalf, srcHighHalf;
  uint8_t repeatTimes;
  uint16_t dstRepStride, srcRepStride;
  TransDataTo5HDParams(bool dstHigh, bool srcHigh, uint8_t repeats, uint16_t dstRep, uint16_t srcRep)
      : dstHighHalf(dstHigh), srcHighHalf(srcHigh), repeatTimes(repeats), dstRepStride(dstRep), srcRepStride(srcRep) {}
};

struct CopyRepeatParams {
  uint16_t dstStride, srcStride, dstRepeatSize, srcRepeatSize;
  CopyRepeatParams(uint16_t dstBlk, uint16_t srcBlk, uint16_t dstRep, uint16_t srcRep)
      : dstStride(dstBlk), srcStride(srcBlk), dstRepeatSize(dstRep), srcRepeatSize(srcRep) {}
};

// Lengths and gaps are in 32-byte blocks.
struct DataCopyParams {
  uint16_t blockCount = 1, blockLen = 0, srcStride = 0, dstStride = 0;
  DataCopyParams() = default;
  DataCopyParams(uint16_t rows, uint16_t length, uint16_t srcGap, uint16_t dstGap)
      : blockCount(rows), blockLen(length), srcStride(srcGap), dstStride(dstGap) {}
};

// The length and the gap in global memory are in bytes; the gap in the unified buffer is in 32-byte blocks.
struct DataCopyExtParams {
  uint16_t blockCount = 1;
  uint32_t blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;
  DataCopyExtParams() = default;
  DataCopyExtParams(uint16_t rows, uint32_t length, uint32_t srcGap, uint32_t dstGap, uint32_t reserved)
      : blockCount(rows), blockLen(length), srcStride(srcGap), dstStride(dstGap), rsv(reserved) {}
};

template <class T> struct DataCopyPadExtParams {
  bool isPad = false;
  uint8_t leftPadding = 0, rightPadding = 0;
  T paddingValue = {};
  DataCopyPadExtParams() = default;
  DataCopyPadExtParams(bool pad, uint8_t left, uint8_t right, T value)
      : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
};

// A row-major matrix of nValue rows and dValue columns, srcDValue elements from row to row, is cut into strips that are
// 32 bytes wide. The strides from strip to strip and from row to row are in 32-byte blocks.
struct Nd2NzParams {
  uint16_t ndNum = 0, nValue = 0, dValue = 0, srcNdMatrixStride = 0, srcDValue = 0;
  uint16_t dstNzC0Stride = 0, dstNzNStride = 0, dstNzMatrixStride = 0;
  Nd2NzParams() = default;
  Nd2NzParams(uint16_t matrices, uint16_t rows, uint16_t columns, uint16_t srcMatrix, uint16_t srcRow,
              uint16_t dstStrip, uint16_t dstRow, uint16_t dstMatrix)
      : ndNum(matrices), nValue(rows), dValue(columns), srcNdMatrixStride(srcMatrix), srcDValue(srcRow),
        dstNzC0Stride(dstStrip), dstNzNStride(dstRow), dstNzMatrixStride(dstMatrix) {}
};

// Everything is counted in fractals of 512 bytes.
struct LoadData2DParams {
  uint16_t startIndex = 0;
  uint8_t repeatTimes = 0;
  uint16_t srcStride = 0;
  uint8_t sid = 0;
  uint16_t dstGap = 0;
  bool ifTranspose = false;
  uint8_t addrMode = 0;
  LoadData2DParams() = default;
  LoadData2DParams(uint16_t start, uint8_t repeats, uint16_t stride, uint8_t reserved, uint16_t gap, bool transpose,
                   uint8_t descending)
      : startIndex(start), repeatTimes(repeats), srcStride(stride), sid(reserved), dstGap(gap), ifTranspose(transpose),
        addrMode(descending) {}
};

struct MmadParams {
  uint16_t m = 0, n = 0, k = 0;
  uint8_t unitFlag = 0;
  bool cmatrixSource = false, cmatrixInitVal = true;
  MmadParams() = default;
  MmadParams(uint16_t rows, uint16_t columns, uint16_t depth, uint8_t unit, bool fromBias, bool fromZero)
      : m(rows), n(columns), k(depth), unitFlag(unit), cmatrixSource(fromBias), cmatrixInitVal(fromZero) {}
};

// srcStride is the number of rows in a strip of the source, and dstStride the elements in a row of the destination.
struct FixpipeParamsV220 {
  uint16_t nSize = 0, mSize = 0, srcStride = 0;
  uint32_t dstStride = 0;
  bool reluEn = false;
  QuantMode_t quantPre = NoQuant;
  FixpipeParamsV220() = default;
  FixpipeParamsV220(uint16_t columns, uint16_t rows, uint16_t srcRows, uint32_t dstRow, bool relu)
      : nSize(columns), mSize(rows), srcStride(srcRows), dstStride(dstRow), reluEn(relu) {}
};

}  // namespace AscendC
