// Which query and head a line of a tile is, and where its results go.
#pragma once
#include "cuda/serving/arguments.cuh"

namespace attnkit {

struct Line {
  int sequence, query, token, head;

  // Lines past the tile's end stand for its last.
  DEVICE Line(const Lines &lines, int line) : sequence(lines.sequence) {
    const u32 index = lines.first + lesser(line, lines.count - 1);
    query = index / Config::kGroup;
    token = lines.first_token + query;
    head = lines.kv_head * Config::kGroup + index % Config::kGroup;
  }

  DEVICE u16 *out(const Results &results) const {
    return results.out + token * results.token_stride + head * results.head_stride;
  }
  DEVICE float &lse(const Results &results, const Batch &batch) const {
    const i64 heads = batch.kv_heads * Config::kGroup;
    return results.lse[Config::kPacked ? i64(head) * batch.tokens + token
                                       : (sequence * heads + head) * batch.q_len + query];
  }
};

} // namespace attnkit
