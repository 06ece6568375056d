// The two ways to assign jobs to blocks. `for_each(visit)` gives `visit` each piece of work that
// falls to this block. On Hopper one warp runs it, and elsewhere the whole block. Neither way makes
// one block wait for another.
#pragma once
#include "cuda/instructions.cuh"
#include "cuda/serving/work.cuh"

namespace attnkit {

// Whether one warp runs `for_each`. One thread of those that do writes the merge tasks.
constexpr bool kOneWarp = Chip::kHopper;

// Split-KV. A job is one tile of queries with all its keys, and is cut into pieces by its own
// length alone. A block takes one piece at a time, or every `turns`-th piece if there are more than
// that.
class TileSchedule {
public:
  DEVICE void plan(const Batch &, const Schedule &, MergeTask *) {}

  template <class Visit>
  DEVICE void for_each(const Batch &batch, const Schedule &schedule, MergeTask *merge_tasks,
                       Visit visit) {
    const u32 heads = batch.kv_heads, tiles = schedule.tiles, turns = schedule.turns;
    for (u32 item = blockIdx.x; item < heads * tiles * turns;) {
      // Decoding heads read the same pages side by side. Prefill tiles share one head's keys in L2.
      constexpr bool kHeadsFirst = Config::kRows == 16;
      const int turn = item / (kHeadsFirst ? heads : tiles) % turns;
      const int kv_head = kHeadsFirst ? item % heads : item / tiles / turns;
      const int tile = tiles - 1 - (kHeadsFirst ? item / heads / turns : item % tiles);
      const Work job = locate(batch, tile, kv_head);
      const int size =
          job.q_len > schedule.longest
              ? greater(job.steps, 1)
              : greater(ceil_div(job.steps, schedule.most_pieces), schedule.least_steps);
      const int pieces = job.lines.count ? greater(ceil_div(job.steps, size), 1) : 0;
      const int place = schedule.short_tiles ? job.lines.sequence * schedule.short_tiles +
                                                   job.lines.first / Config::kRows
                                             : tile;
      const int slot = (place * heads + kv_head) * schedule.most_pieces;
      if (merge_tasks && turn == 0 && (kOneWarp ? lane_index() == 0 : threadIdx.x == 0))
        merge_tasks[tile * heads + kv_head] = {pieces, slot, slot + 1, 1, job.lines};
#pragma unroll 1
      for (int piece = turn; piece < pieces; piece += turns)
        visit(job.piece(piece * size, lesser(piece * size + size, job.steps),
                        pieces > 1 ? slot + piece : -1, piece == 0));
      if (!schedule.counter)
        return;
      item = gridDim.x + draw(schedule.counter);
    }
  }

private:
  DEVICE int draw(int *counter) {
    if constexpr (kOneWarp)
      return uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0);
    __syncthreads();
    if (threadIdx.x == 0)
      drawn_[0] = atomicAdd(counter, 1);
    __syncthreads();
    return uniform(drawn_[0]);
  }

  Spares<int, !kOneWarp> drawn_;
};

// Stream-K. The grid's blocks form columns, and column c has the jobs c, c + columns, ... Their
// steps are laid end to end, and each of the column's blocks, or streams, takes an equal share.
// This object lives in shared memory.
class StreamSchedule {
public:
  // The whole block calls this, and passes a barrier before `for_each`.
  DEVICE void plan(const Batch &batch, const Schedule &schedule, MergeTask *merge_tasks) {
    const int jobs = u32(schedule.tiles * batch.kv_heads) / schedule.columns;
    const int run = ceil_div(jobs, Config::kThreads);
    const int first = lesser<int>(threadIdx.x * run, jobs), last = lesser(first + run, jobs);
    i64 own = 0;
#pragma unroll 1
    for (int ordinal = first; ordinal < last; ++ordinal) {
      const int steps = cost(job_at(batch, schedule, ordinal));
      own += steps;
      if (steps == 0 && blockIdx.x < schedule.columns && tasks_by_job(batch, schedule))
        merge_tasks[job_number(schedule, ordinal)].pieces = 0;
    }
    i64 total, origin = sum_before(own, total);
    const u32 offered = gridDim.x / schedule.columns, stream = blockIdx.x / schedule.columns;
    const u32 streams = clamp<i64>(total / kLeastShare, 1, offered);
    const i64 begin = u64(total) * stream / streams;
    if (threadIdx.x == 0 && begin >= total)
      left_ = 0;
    if (begin < origin || begin >= origin + own)
      return;
    int ordinal = first;
#pragma unroll 1
    for (; ordinal + 1 < last; ++ordinal) {
      const int passed = cost(job_at(batch, schedule, ordinal));
      if (origin + passed > begin)
        break;
      origin += passed;
    }
    total_ = total, streams_ = streams, ordinal_ = ordinal, jobs_ = jobs;
    end_ = u64(total) * (stream + 1) / streams;
    left_ = end_ - origin, skip_ = begin - origin;
  }

  // A share has at most two pieces: the end or middle of its first job, and the start of its last.
  template <class Visit>
  DEVICE void for_each(const Batch &batch, const Schedule &schedule, MergeTask *merge_tasks,
                       Visit visit) {
    const int block = blockIdx.x, columns = schedule.columns;
    const bool by_job = tasks_by_job(batch, schedule);
    if (!by_job && (kOneWarp ? lane_index() == 0 : threadIdx.x == 0))
      merge_tasks[block].pieces = 0;
    i64 left = left_;
#pragma unroll 1
    for (int ordinal = ordinal_, from = skip_; left > 0 && ordinal < jobs_; ++ordinal, from = 0) {
      const Work job = job_at(batch, schedule, ordinal);
      const int whole = cost(job), to = lesser<i64>(left, whole);
      left -= whole;
      if (whole == 0)
        continue;
      const int slot = to - from == whole ? -1 : from ? block : int(gridDim.x) + block;
      if (from == 0 && (by_job || to < whole) &&
          (kOneWarp ? lane_index() == 0 : threadIdx.x == 0)) {
        const int last_stream = u64((end_ - left) * streams_ - 1) / u64(total_);
        merge_tasks[by_job ? job_number(schedule, ordinal) : block] = {
            last_stream - block / columns + 1, slot, block + columns, columns, job.lines};
      }
      visit(job.piece(greater(from - kSetUp, 0), greater(to - kSetUp, 0), slot, from == 0));
    }
  }

private:
  // In steps: what starting and finishing a job costs, and the least that is worth a block.
  static constexpr int kSetUp = Config::kRows == 16 ? 1 : 2, kLeastShare = 3 * kSetUp;

  // Each job has a task, or each block for the job that it cuts: whichever gives the merge fewer.
  DEVICE static bool tasks_by_job(const Batch &batch, const Schedule &schedule) {
    return schedule.tiles * batch.kv_heads < gridDim.x;
  }
  DEVICE static u32 job_number(const Schedule &schedule, int ordinal) {
    return ordinal * schedule.columns + blockIdx.x % schedule.columns;
  }
  DEVICE static Work job_at(const Batch &batch, const Schedule &schedule, int ordinal) {
    const u32 job = job_number(schedule, ordinal);
    return locate(batch, job / batch.kv_heads, job % batch.kv_heads);
  }
  DEVICE static int cost(const Work &job) { return job.lines.count ? job.steps + kSetUp : 0; }

  // The sum of `own` over the threads before this one, and over all.
  DEVICE i64 sum_before(i64 own, i64 &total) {
    i64 sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const i64 earlier = __shfl_up_sync(kAllLanes, sum, distance);
      sum += lane_index() >= distance ? earlier : 0;
    }
    if (lane_index() == 31)
      warp_sums_[threadIdx.x / 32] = sum;
    __syncthreads();
    total = 0;
#pragma unroll
    for (int warp = 0; warp < Config::kThreads / 32; ++warp) {
      total += warp_sums_[warp];
      sum += warp < threadIdx.x / 32 ? warp_sums_[warp] : 0;
    }
    return sum - own;
  }

  i64 warp_sums_[Config::kThreads / 32];
  i64 total_, end_;
  i64 left_; // from the start of the first job to the end of the share
  int skip_; // from there to the start of the share
  int streams_, ordinal_, jobs_;
};

} // namespace attnkit
