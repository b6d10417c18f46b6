// Ascend C's tensors, buffers, queues, synchronisation and copies.
#pragma once

#include "calls.h"

namespace AscendC {

inline int64_t GetBlockIdx() { return sim::blockIndex(); }
inline int64_t GetBlockNum() { return sim::blockCount(); }
inline int64_t GetSubBlockIdx() { return sim::subBlockIndex(); }

template <class T> struct LocalTensor {
  sim::Local local = {sim::Tag<T>::type};

  LocalTensor operator[](uint32_t offset) const {
    LocalTensor moved = *this;
    moved.local.address += offset * sizeof(T);
    return moved;
  }
  template <class U> LocalTensor<U> ReinterpretCast() const {
    return {{sim::Tag<U>::type, local.buffer, local.lease, local.address, local.end}};
  }
  uint32_t GetSize() const { return (local.end - local.address) / sizeof(T); }
  T GetValue(uint32_t index) const {
    T value;
    sim::getValue(&value, local, index);
    return value;
  }
  void SetValue(uint32_t index, T value) const { sim::setValue(&value, local, index); }
};

// There is no SetValue: on the device it goes through a cache in which cores overwrite each other's neighbouring bytes.
template <class T> struct GlobalTensor {
  uint64_t address = 0;

  void SetGlobalBuffer(T* start, uint64_t = 0) { address = reinterpret_cast<uint64_t>(start); }
  GlobalTensor operator[](uint64_t offset) const { return {address + offset * sizeof(T)}; }
  T GetValue(uint64_t index) const {
    T value;
    sim::getGlobalValue(&value, address + index * sizeof(T), sizeof(T));
    return value;
  }
};

template <TPosition position = TPosition::VECCALC> struct TBuf {
  int handle = -1;

  template <class T> LocalTensor<T> Get() {
    LocalTensor<T> tensor;
    sim::getTensor(tensor.local, handle);
    return tensor;
  }
  template <class T> LocalTensor<T> Get(uint32_t count) { return GetWithOffset<T>(count, 0); }
  template <class T> LocalTensor<T> GetWithOffset(uint32_t count, uint32_t byteOffset) {
    LocalTensor<T> tensor;
    sim::getTensor(tensor.local, handle, count * sizeof(T), byteOffset);
    return tensor;
  }
};

template <TPosition position, int32_t depth> struct TQue {
  static_assert(position != TPosition::VECCALC && depth > 0, "a queue is not VECCALC, and has a depth of at least 1");
  int handle = -1;

  template <class T> LocalTensor<T> AllocTensor() {
    LocalTensor<T> tensor;
    sim::allocTensor(tensor.local, handle);
    return tensor;
  }
  template <class T> void EnQue(const LocalTensor<T>& tensor) { sim::enqueue(tensor.local, handle); }
  template <class T> LocalTensor<T> DeQue() {
    LocalTensor<T> tensor;
    sim::dequeue(tensor.local, handle);
    return tensor;
  }
  template <class T> void FreeTensor(LocalTensor<T>& tensor) { sim::freeTensor(tensor.local, handle); }
};

struct TPipe {
  TPipe() { sim::openPipe(this); }

  template <TPosition position> void InitBuffer(TBuf<position>& buffer, uint32_t bytes) {
    sim::initBuffer(buffer.handle, position, bytes);
  }
  template <TPosition position, int32_t depth>
  void InitBuffer(TQue<position, depth>& queue, int64_t buffers, uint32_t bytes) {
    sim::initQueue(queue.handle, position, depth, buffers, bytes);
  }
  TEventID FetchEventID(HardEvent event) { return sim::fetchEvent(event); }
  template <HardEvent event> TEventID FetchEventID() { return sim::fetchEvent(event); }
  template <HardEvent event> TEventID AllocEventID() { return sim::allocEvent(event); }
  template <HardEvent event> void ReleaseEventID(TEventID id) { sim::releaseEvent(event, id); }
};

template <pipe_t pipe> void PipeBarrier() { sim::barrier(pipe); }
template <HardEvent event> void SetFlag(int32_t id) { sim::setFlag(event, id); }
template <HardEvent event> void WaitFlag(int32_t id) { sim::waitFlag(event, id); }

template <class T> void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyParams& rows) {
  sim::copyIn(dst.local, src.address, rows);
}
template <class T> void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& rows) {
  sim::copyOut(dst.address, src.local, rows);
}
template <class T> void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyParams& rows) {
  sim::copyLocal(dst.local, src.local, rows);
}
template <template <class> class Dst, template <class> class Src, class T>
void DataCopy(const Dst<T>& dst, const Src<T>& src, uint32_t count) {
  DataCopy(dst, src, sim::wholeBlocks(sim::Tag<T>::type, count));
}

template <class T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& rows,
                 const DataCopyPadExtParams<T>& pad) {
  sim::copyInPadded(dst.local, src.address, rows, {pad.isPad, pad.leftPadding, pad.rightPadding, &pad.paddingValue});
}
template <class T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& rows) {
  sim::copyOutPadded(dst.address, src.local, rows);
}

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() { return static_cast<AscendC::TPipe*>(sim::currentPipe()); }
