// Ascend C's vector instructions and library functions. Most have a count form and a mask, repeat and stride form.
#pragma once

#include "tensors.h"

namespace AscendC {

// Macros rather than aliases, which a kernel would see and could collide with.
#define In(T) const LocalTensor<T>&
#define Out(T) const LocalTensor<T>&

#define SIM_BINARY(Name)                                                                                           \
  template <class T> void Name(Out(T) dst, In(T) a, In(T) b, int32_t count) {                                      \
    sim::elementwise(sim::Op::Name, dst.local, &a.local, &b.local, nullptr, count);                                \
  }                                                                                                                \
  template <class T>                                                                                               \
  void Name(Out(T) dst, In(T) a, In(T) b, sim::Mask mask, int64_t repeats, const BinaryRepeatParams& strides) {    \
    sim::elementwise(sim::Op::Name, dst.local, &a.local, &b.local, nullptr, {mask, repeats, strides});             \
  }
SIM_BINARY(Add) SIM_BINARY(Sub) SIM_BINARY(Mul) SIM_BINARY(Div) SIM_BINARY(Max) SIM_BINARY(Min)
SIM_BINARY(And) SIM_BINARY(Or) SIM_BINARY(MulAddDst) SIM_BINARY(FusedMulAdd)
#undef SIM_BINARY

#define SIM_WITH_SCALAR(Name)                                                                                      \
  template <class T> void Name(Out(T) dst, In(T) a, const T& b, int32_t count) {                                   \
    sim::elementwise(sim::Op::Name, dst.local, &a.local, nullptr, &b, count);                                      \
  }                                                                                                                \
  template <class T>                                                                                               \
  void Name(Out(T) dst, In(T) a, const T& b, sim::Mask mask, int64_t repeats, const UnaryRepeatParams& strides) {  \
    sim::elementwise(sim::Op::Name, dst.local, &a.local, nullptr, &b, {mask, repeats, strides});                   \
  }
SIM_WITH_SCALAR(Adds) SIM_WITH_SCALAR(Muls) SIM_WITH_SCALAR(Maxs) SIM_WITH_SCALAR(Mins)
SIM_WITH_SCALAR(ShiftLeft) SIM_WITH_SCALAR(ShiftRight) SIM_WITH_SCALAR(Axpy)
#undef SIM_WITH_SCALAR

#define SIM_UNARY(Name)                                                                                            \
  template <class T> void Name(Out(T) dst, In(T) a, int32_t count) {                                               \
    sim::elementwise(sim::Op::Name, dst.local, &a.local, nullptr, nullptr, count);                                 \
  }                                                                                                                \
  template <class T>                                                                                               \
  void Name(Out(T) dst, In(T) a, sim::Mask mask, int64_t repeats, const UnaryRepeatParams& strides) {              \
    sim::elementwise(sim::Op::Name, dst.local, &a.local, nullptr, nullptr, {mask, repeats, strides});              \
  }
SIM_UNARY(Abs) SIM_UNARY(Exp) SIM_UNARY(Ln) SIM_UNARY(Sqrt) SIM_UNARY(Rsqrt) SIM_UNARY(Reciprocal)
SIM_UNARY(Relu) SIM_UNARY(Not)
#undef SIM_UNARY

template <class T> void Copy(Out(T) dst, In(T) src, sim::Mask mask, int64_t repeats, const CopyRepeatParams& strides) {
  sim::elementwise(sim::Op::Copy, dst.local, &src.local, nullptr, nullptr,
                   {mask, repeats, strides.dstStride, strides.srcStride, strides.dstRepeatSize, strides.srcRepeatSize});
}

template <class T> void Duplicate(Out(T) dst, const T& value, int32_t count) {
  sim::elementwise(sim::Op::Duplicate, dst.local, nullptr, nullptr, &value, count);
}
template <class T>
void Duplicate(Out(T) dst, const T& value, sim::Mask mask, int64_t repeats, uint16_t dstBlk, int64_t dstRep) {
  sim::elementwise(sim::Op::Duplicate, dst.local, nullptr, nullptr, &value, {mask, repeats, dstBlk, 0, dstRep, 0});
}

template <class T, class U> void Cast(Out(T) dst, In(U) src, RoundMode mode, uint32_t count) {
  sim::cast(dst.local, src.local, mode, count);
}
template <class T, class U>
void Cast(Out(T) dst, In(U) src, RoundMode mode, sim::Mask mask, int64_t repeats, const UnaryRepeatParams& strides) {
  sim::cast(dst.local, src.local, mode, {mask, repeats, strides});
}

template <class T, class U> void Compare(Out(U) dst, In(T) a, In(T) b, CMPMODE mode, uint32_t count) {
  sim::compare(dst.local, a.local, &b.local, nullptr, mode, count);
}
template <class T, class U>
void Compare(Out(U) dst, In(T) a, In(T) b, CMPMODE mode, sim::Mask mask, int64_t repeats,
             const BinaryRepeatParams& strides) {
  sim::compare(dst.local, a.local, &b.local, nullptr, mode, {mask, repeats, strides});
}
template <class T, class U> void CompareScalar(Out(U) dst, In(T) a, T b, CMPMODE mode, uint32_t count) {
  sim::compare(dst.local, a.local, nullptr, &b, mode, count);
}
template <class T, class U>
void CompareScalar(Out(U) dst, In(T) a, T b, CMPMODE mode, sim::Mask mask, int64_t repeats,
                   const UnaryRepeatParams& strides) {
  sim::compare(dst.local, a.local, nullptr, &b, mode, {mask, repeats, strides});
}

template <class T, class U> void Select(Out(T) dst, In(U) choice, In(T) a, In(T) b, SELMODE mode, uint32_t count) {
  sim::select(dst.local, choice.local, a.local, &b.local, nullptr, mode, count);
}
template <class T, class U>
void Select(Out(T) dst, In(U) choice, In(T) a, In(T) b, SELMODE mode, sim::Mask mask, int64_t repeats,
            const BinaryRepeatParams& strides) {
  sim::select(dst.local, choice.local, a.local, &b.local, nullptr, mode, {mask, repeats, strides});
}
template <class T, class U> void Select(Out(T) dst, In(U) choice, In(T) a, T b, SELMODE mode, uint32_t count) {
  sim::select(dst.local, choice.local, a.local, nullptr, &b, mode, count);
}
template <class T, class U>
void Select(Out(T) dst, In(U) choice, In(T) a, T b, SELMODE mode, sim::Mask mask, int64_t repeats,
            const BinaryRepeatParams& strides) {
  sim::select(dst.local, choice.local, a.local, nullptr, &b, mode, {mask, repeats, strides});
}

template <class T> void Brcb(Out(T) dst, In(T) src, int64_t repeats, const BrcbRepeatParams& strides) {
  sim::spread(dst.local, src.local, repeats, strides);
}
template <class T> void Gather(Out(T) dst, In(T) src, In(uint32_t) byteOffsets, uint32_t base, uint32_t count) {
  sim::gather(dst.local, src.local, byteOffsets.local, base, count);
}
template <class T>
void GatherMask(Out(T) dst, In(T) src, uint8_t pattern, bool counted, uint32_t count, const GatherMaskParams& strides,
                uint64_t& taken) {
  taken = sim::gatherPattern(dst.local, src.local, pattern, counted, count, strides);
}
template <class T>
void TransDataTo5HD(const LocalTensor<T> (&dst)[16], const LocalTensor<T> (&src)[16],
                    const TransDataTo5HDParams& strides) {
  sim::Local to[16], from[16];
  for (int block = 0; block < 16; block++) to[block] = dst[block].local, from[block] = src[block].local;
  sim::transpose(to, from, strides);
}
template <class T> void CreateVecIndex(Out(T) dst, const T& first, uint32_t count) {
  sim::sequence(dst.local, &first, count);
}

template <class T>
void WholeReduceSum(Out(T) dst, In(T) src, sim::Mask mask, int32_t repeats, int32_t dstRep, int32_t srcBlk,
                    int32_t srcRep) {
  sim::reduceRepeats(sim::Fold::Sum, dst.local, src.local, {mask, repeats, 1, srcBlk, dstRep, srcRep},
                     ReduceOrder::ORDER_ONLY_VALUE);
}
template <class T> void ReduceSum(Out(T) dst, In(T) src, Out(T) scratch, int32_t count) {
  sim::reduceAll(sim::Fold::Sum, dst.local, src.local, scratch.local, count, false);
}

#define SIM_EXTREME(Name)                                                                                          \
  template <class T>                                                                                               \
  void WholeReduce##Name(Out(T) dst, In(T) src, sim::Mask mask, int32_t repeats, int32_t dstRep, int32_t srcBlk,   \
                         int32_t srcRep, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {                     \
    sim::reduceRepeats(sim::Fold::Name, dst.local, src.local, {mask, repeats, 1, srcBlk, dstRep, srcRep}, order);  \
  }                                                                                                                \
  template <class T> void Reduce##Name(Out(T) dst, In(T) src, Out(T) scratch, int32_t count, bool index = false) { \
    sim::reduceAll(sim::Fold::Name, dst.local, src.local, scratch.local, count, index);                            \
  }
SIM_EXTREME(Max) SIM_EXTREME(Min)
#undef SIM_EXTREME

// Unlike everywhere else, the repeat count comes before the mask.
#define SIM_BLOCK_REDUCE(Name)                                                                                     \
  template <class T>                                                                                               \
  void BlockReduce##Name(Out(T) dst, In(T) src, int32_t repeats, sim::Mask mask, int32_t dstRep, int32_t srcBlk,   \
                         int32_t srcRep) {                                                                         \
    sim::reduceBlocks(sim::Fold::Name, dst.local, src.local, {mask, repeats, 1, srcBlk, dstRep, srcRep});          \
  }
SIM_BLOCK_REDUCE(Sum) SIM_BLOCK_REDUCE(Max) SIM_BLOCK_REDUCE(Min)
#undef SIM_BLOCK_REDUCE

#define SIM_LIBRARY(Name)                                                                                          \
  template <class T> void Name(Out(T) dst, In(T) src, Out(uint8_t) scratch, uint32_t count) {                      \
    sim::library(sim::Function::Name, dst.local, &src.local, nullptr, nullptr, scratch.local, count);              \
  }
SIM_LIBRARY(Tanh) SIM_LIBRARY(Erf) SIM_LIBRARY(Sin) SIM_LIBRARY(Cos) SIM_LIBRARY(Floor)
#undef SIM_LIBRARY

template <class T> void Power(Out(T) dst, In(T) base, In(T) exponent, Out(uint8_t) scratch, uint32_t count) {
  sim::library(sim::Function::Power, dst.local, &base.local, &exponent.local, nullptr, scratch.local, count);
}
template <class T> void Power(Out(T) dst, In(T) base, const T& exponent, Out(uint8_t) scratch, uint32_t count) {
  sim::library(sim::Function::Power, dst.local, &base.local, nullptr, &exponent, scratch.local, count);
}
template <class T> void Power(Out(T) dst, const T& base, In(T) exponent, Out(uint8_t) scratch, uint32_t count) {
  sim::library(sim::Function::Power, dst.local, nullptr, &exponent.local, &base, scratch.local, count);
}

#undef In
#undef Out

}  // namespace AscendC
