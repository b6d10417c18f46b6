// Which tiles this core visits, and in what order.

__aicore__ inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
__aicore__ inline int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
__aicore__ inline int64_t roundUp(int64_t a, int64_t b) { return divideUp(a, b) * b; }

// A Compare must cover whole repeats of 256 bytes, and the narrowest type compared is half.
constexpr int64_t laneGroup = 128;

// One axis of the loop nest, cut into `tiles` pieces of `extent`. The next piece comes after `pace` jobs or, if the
// axis is reduced, after `pace` sweeps.
struct LoopAxis {
  int64_t size, extent, tiles, pace;
  bool reduced;
};

// One visit to a tile.
template <int rank> struct Visit {
  int64_t origin[rank];
  int64_t rows, columns, job, pass;
  bool first, last;  // Among this core's sweeps of the job, in this pass.
  bool closes;       // The job's results are all known by the end of this visit.

  // Whether values that follow `level` reductions are needed.
  __aicore__ inline bool reaches(int64_t level) const { return closes || pass >= level; }
  // Whether those values also go into the next reductions, or into memory.
  __aicore__ inline bool consumes(int64_t level) const { return reaches(level) && pass <= level; }
};

// A job is a tile of the kept axes, and a sweep is a tile of the reduced ones. A job with one sweep is read once,
// however many reductions follow each other. Any other is swept once per pass, by `parts` cores.
template <int rank> struct TileWalk {
  LoopAxis axes[rank];
  int64_t rowAxis;      // The bit of the axis along which a tile's rows lie, or 0 if it has one row.
  int64_t rows, pitch;  // Of a full tile. The pitch is the lanes from one row to the next on chip.
  int64_t skews;        // 1 if every slot on chip has a spare lane group, so that its register can start 256 bytes in.
  int64_t gap0, gap1;   // The unused bytes after the first and the second third of the buffers.
  int64_t jobs, sweeps, parts;
  int64_t runs;      // Of consecutive jobs, each on one core. A run leaves one partial row of each column sum.
  int64_t partials;  // How many partial results each reduction of a job has in the workspace, or 0.
  int64_t firstPass, passes;
  int64_t closing;  // Whether this launch finishes its jobs.

  // This core's share.
  int64_t part, firstJob, firstSweep, ownSweeps, visits;

  __aicore__ inline void takeShare(int64_t block, int64_t blocks) {
    const int64_t team = block / parts, teams = blocks / parts;
    part = block % parts;
    firstJob = team * jobs / teams;
    firstSweep = part * sweeps / parts;
    ownSweeps = (part + 1) * sweeps / parts - firstSweep;
    visits = ((team + 1) * jobs / teams - firstJob) * passes * ownSweeps;
  }

  __aicore__ inline void locate(Visit<rank>& visit, int64_t number) const {
    const int64_t sweep = number % ownSweeps, pass = number / ownSweeps % passes;
    visit.job = firstJob + number / ownSweeps / passes;
    visit.pass = firstPass + pass;
    visit.first = sweep == 0;
    visit.last = sweep == ownSweeps - 1;
    visit.closes = closing && visit.last && pass == passes - 1;
    visit.rows = 1;
    for (int index = 0; index < rank; ++index) {
      const LoopAxis& axis = axes[index];
      visit.origin[index] = (axis.reduced ? firstSweep + sweep : visit.job) / axis.pace % axis.tiles * axis.extent;
      visit.columns = smaller(axis.extent, axis.size - visit.origin[index]);
      if (rowAxis >> index & 1) visit.rows = visit.columns;
    }
  }

  // The distinct rows of a value that varies along the axes in `span`.
  __aicore__ inline int64_t height(const Visit<rank>& visit, int64_t span) const {
    return span & rowAxis ? visit.rows : 1;
  }

  // Whether such a value differs from that of the tile which `held` names. Afterwards it names this tile.
  __aicore__ inline bool moved(const Visit<rank>& visit, int64_t span, int64_t& held) const {
    const int64_t before = held;
    held = 0;
    for (int index = 0; index < rank; ++index) {
      if (span >> index & 1) held = held * axes[index].size + visit.origin[index];
    }
    return held != before;
  }

  // A size or an offset on chip, from the three quantities that buffers grow with.
  __aicore__ inline uint32_t bytes(int64_t perLaneGroup, int64_t perRowGroup, int64_t perEightRows,
                                   int64_t fixed) const {
    return perLaneGroup * (divideUp(rows * pitch, laneGroup) + skews) + perRowGroup * divideUp(rows, laneGroup) +
           perEightRows * divideUp(rows, 8) + fixed;
  }

  // Skews part the banks only if every buffer starts at the first of them.
  __aicore__ inline uint32_t padded(uint32_t size) const { return skews ? roundUp(size, 512) : size; }
};
