// One launch may run many independent jobs of one kernel. Each block then finds its parameters in a table.

// The table starts with one word for each block. Its four 16-bit fields give the block's number within its job, and the
// words at which that job's addresses, scalars and other parameters start.
struct JobTable {
  GlobalTensor<int64_t> words;
  int64_t entry;

  __aicore__ inline explicit JobTable(GM_ADDR table) {
    words.SetGlobalBuffer((__gm__ int64_t*)table);
    entry = words.GetValue(GetBlockIdx());
  }
  __aicore__ inline int64_t field(int index) const { return entry >> 16 * index & 0xffff; }
  __aicore__ inline int64_t block() const { return field(0); }
  __aicore__ inline GM_ADDR address(int64_t index) { return (GM_ADDR)words.GetValue(field(1) + index); }
  __aicore__ inline int64_t scalar(int64_t index) { return words.GetValue(field(2) + index); }
  __aicore__ inline int64_t number(int64_t index) { return words.GetValue(field(3) + index); }
};
