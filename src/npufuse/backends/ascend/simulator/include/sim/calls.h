// What the runtime library exports to kernels. Any of these may end the launch, by an exception that `run` catches.
#pragma once

#include "../launch.h"
#include "types.h"

#pragma GCC visibility push(default)

namespace sim {

using namespace AscendC;

enum class Type { U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64 };

// Left undefined for other types, so a tensor of bool does not compile.
template <class T> struct Tag;
#define SIM_TAG(T, tag) \
  template <> struct Tag<T> { static constexpr Type type = Type::tag; };
SIM_TAG(uint8_t, U8) SIM_TAG(int8_t, I8) SIM_TAG(uint16_t, U16) SIM_TAG(int16_t, I16)
SIM_TAG(uint32_t, U32) SIM_TAG(int32_t, I32) SIM_TAG(uint64_t, U64) SIM_TAG(int64_t, I64)
SIM_TAG(half, F16) SIM_TAG(bfloat16_t, BF16) SIM_TAG(float, F32) SIM_TAG(double, F64)
#undef SIM_TAG

enum class Op {
  Add, Sub, Mul, Div, Max, Min, And, Or, MulAddDst, FusedMulAdd,
  Adds, Muls, Maxs, Mins, ShiftLeft, ShiftRight, Axpy,
  Abs, Exp, Ln, Sqrt, Rsqrt, Reciprocal, Relu, Not, Copy, Duplicate,
};
enum class Fold { Sum, Max, Min };
enum class Function { Tanh, Erf, Sin, Cos, Floor, Power };

// A tensor in one of the on-chip memories.
struct Local {
  Type type;
  int32_t buffer = -1;
  uint32_t lease = 0;  // Which AllocTensor of a queue's buffer this came from.
  int64_t address = 0, end = 0;
};

// The lanes of one repeat that take part: the first `length`, or those set in two words.
struct Mask {
  uint64_t length = 0;
  const uint64_t* bits = nullptr;
  Mask(uint64_t lanes);
  Mask(const uint64_t* words);
};

// The elements that a vector instruction visits. Strides are in 32-byte blocks, for the destination and each source.
struct Lanes {
  bool counted = false;
  int64_t count = 0;
  Mask mask = uint64_t{0};
  int64_t repeats = 0;  // Wider than on the device, so that a count which would wrap there is seen.
  int64_t blockStride[3] = {1, 1, 1}, repeatStride[3] = {8, 8, 8};
  Lanes(int64_t count);
  Lanes(Mask mask, int64_t repeats, int64_t dstBlk, int64_t srcBlk, int64_t dstRep, int64_t srcRep);
  Lanes(Mask mask, int64_t repeats, const UnaryRepeatParams& strides);
  Lanes(Mask mask, int64_t repeats, const BinaryRepeatParams& strides);
};

struct Padding {
  bool given;
  int left, right;
  const void* value;
};

struct Launch {
  uint32_t blocks;
  const void* arguments;
  size_t argumentBytes;
  const NpufuseRange* readable;
  size_t readableCount;
  const NpufuseRange* writable;
  size_t writableCount;
  NpufuseCounts* counts;
  NpufuseTiming* timing;
  char* message;
  size_t messageSize;
};

int run(void (*kernel)(const char* arguments), size_t argumentBytes, bool mixed, const Launch& launch);
bool onCube();
int64_t subBlockIndex();
int64_t blockIndex();
int64_t blockCount();

void openPipe(void* pipe);
void* currentPipe();
void initBuffer(int& handle, TPosition position, int64_t bytes);
void initQueue(int& handle, TPosition position, int depth, int64_t buffers, int64_t bytes);
void getTensor(Local& tensor, int handle, int64_t bytes, int64_t offset);
void getTensor(Local& tensor, int handle);
void allocTensor(Local& tensor, int handle);
void enqueue(const Local& tensor, int handle);
void dequeue(Local& tensor, int handle);
void freeTensor(const Local& tensor, int handle);

void barrier(pipe_t pipe);
int fetchEvent(HardEvent event);
int allocEvent(HardEvent event);
void releaseEvent(HardEvent event, int id);
void setFlag(HardEvent event, int id);
void waitFlag(HardEvent event, int id);
void setCrossCoreFlag(pipe_t pipe, int id);
void waitCrossCoreFlag(int id);

void getValue(void* value, const Local& tensor, int64_t index);
void setValue(const void* value, const Local& tensor, int64_t index);
void getGlobalValue(void* value, uint64_t address, size_t bytes);

DataCopyParams wholeBlocks(Type type, int64_t count);
void copyIn(const Local& dst, uint64_t src, const DataCopyParams& rows);
void copyOut(uint64_t dst, const Local& src, const DataCopyParams& rows);
void copyLocal(const Local& dst, const Local& src, const DataCopyParams& rows);
void copyInPadded(const Local& dst, uint64_t src, const DataCopyExtParams& rows, const Padding& padding);
void copyOutPadded(uint64_t dst, const Local& src, const DataCopyExtParams& rows);

void elementwise(Op op, const Local& dst, const Local* src0, const Local* src1, const void* scalar, const Lanes& lanes);
void cast(const Local& dst, const Local& src, RoundMode mode, const Lanes& lanes);
void compare(const Local& dst, const Local& src0, const Local* src1, const void* scalar, CMPMODE mode,
             const Lanes& lanes);
void select(const Local& dst, const Local& choice, const Local& src0, const Local* src1, const void* scalar,
            SELMODE mode, const Lanes& lanes);
void spread(const Local& dst, const Local& src, int64_t repeats, const BrcbRepeatParams& strides);
void gather(const Local& dst, const Local& src, const Local& offsets, int64_t base, int64_t count);
uint64_t gatherPattern(const Local& dst, const Local& src, int pattern, bool counted, int64_t count,
                       const GatherMaskParams& strides);
void transpose(const Local (&dst)[16], const Local (&src)[16], const TransDataTo5HDParams& strides);
void sequence(const Local& dst, const void* first, int64_t count);
void reduceRepeats(Fold fold, const Local& dst, const Local& src, const Lanes& lanes, ReduceOrder order);
void reduceBlocks(Fold fold, const Local& dst, const Local& src, const Lanes& lanes);
void reduceAll(Fold fold, const Local& dst, const Local& src, const Local& scratch, int64_t count, bool withIndex);
// A null source stands for `scalar`, or for nothing where the function takes one operand.
void library(Function function, const Local& dst, const Local* src0, const Local* src1, const void* scalar,
             const Local& scratch, int64_t count);

void copyInStrips(const Local& dst, uint64_t src, const Nd2NzParams& matrix);
void loadFractals(const Local& dst, const Local& src, const LoadData2DParams& fractals);
void multiply(const Local& dst, const Local& left, const Local& right, const MmadParams& sizes);
void copyOutProduct(uint64_t dst, Type type, const Local& src, const FixpipeParamsV220& matrix);

}  // namespace sim

#pragma GCC visibility pop
