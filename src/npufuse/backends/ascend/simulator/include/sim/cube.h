// Ascend C's calls for the cube core, and the flags between it and its two vector cores.
#pragma once

#include "tensors.h"

namespace AscendC {

template <uint8_t mode, pipe_t pipe> void CrossCoreSetFlag(uint16_t id) {
  static_assert(mode == 2, "only mode 2, between a cube core and its two vector cores, is modelled");
  sim::setCrossCoreFlag(pipe, id);
}
inline void CrossCoreWaitFlag(uint16_t id) { sim::waitCrossCoreFlag(id); }

template <class T> void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& matrix) {
  sim::copyInStrips(dst.local, src.address, matrix);
}
template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& fractals) {
  sim::loadFractals(dst.local, src.local, fractals);
}
template <class T, class U, class S>
void Mmad(const LocalTensor<T>& dst, const LocalTensor<U>& left, const LocalTensor<S>& right, const MmadParams& sizes) {
  sim::multiply(dst.local, left.local, right.local, sizes);
}
template <class T, class U>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& matrix) {
  sim::copyOutProduct(dst.address, sim::Tag<T>::type, src.local, matrix);
}

}  // namespace AscendC
