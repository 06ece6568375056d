// The instructions that read and write LDS.
#pragma once
#include "emulator/banks.h"
#include "emulator/races.h"
#include "emulator/transfer.h"

namespace emulator {

inline Lanes<u32> lds_addresses(const Wave &wave, const Operand &base, u32 offset) {
  Lanes<u32> address = dwords(wave, base);
  for (u32 &x : address.at)
    x += offset;
  return address;
}

// The offset of access `part`, of one or two.
inline u32 lds_offset(const Instruction &in, int part) {
  const Transfer transfer = transfer_of(in);
  const u32 unit = transfer.pair_stride * transfer.bytes;
  return unit ? (part ? in.offset1 : in.offset0) * unit : in.offset;
}

inline void lds_read(Wave &wave, const Instruction &in) {
  const Transfer transfer = transfer_of(in);
  const bool paired = transfer.pair_stride;
  // The destination may overwrite the address.
  const Lanes<u32> addresses[] = {lds_addresses(wave, in.operands[1], lds_offset(in, 0)),
                                  lds_addresses(wave, in.operands[1], lds_offset(in, 1))};
  for (int part = 0; part <= paired; ++part) {
    const int first = in.operands[0].index + part * transfer.bytes / 4;
    for_each_lane(wave.exec(), [&](int lane) {
      if (const u8 *data = read_lds(wave, addresses[part][lane], transfer.bytes))
        to_registers(wave, first, lane, transfer, data);
    });
    count_conflicts(wave, paired ? Access::kPairedRead : Access::kRead, addresses[part],
                    transfer.bytes);
  }
  wave.issue(kLds, in.operands[0]);
}

inline void lds_write(Wave &wave, const Instruction &in) {
  const Transfer transfer = transfer_of(in);
  for (int part = 0; part <= (transfer.pair_stride != 0); ++part) {
    const Lanes<u32> address = lds_addresses(wave, in.operands[0], lds_offset(in, part));
    for_each_lane(wave.exec(), [&](int lane) {
      u8 data[kMaxTransfer];
      from_registers(wave, in.operands[1 + part].index, lane, transfer, data);
      write_lds(wave, kLds, address[lane], data, transfer.bytes);
    });
    count_conflicts(wave, Access::kWrite, address, transfer.bytes);
  }
  wave.issue(kLds);
}

// Each 16 lanes read a matrix of 16 columns, row by row and eight bytes to a lane. Each lane then
// receives one column.
template <class Element> void lds_read_transposed(Wave &wave, const Instruction &in) {
  constexpr int kRows = 8 / sizeof(Element);
  if (wave.exec() != ~0ull)
    return wave.fault("a transposing read needs every lane to be active");
  const Lanes<u32> address = lds_addresses(wave, in.operands[1], in.offset);
  Element matrices[kLanes / 16][kRows][16];
  for (int lane = 0; lane < kLanes; ++lane) {
    if (address[lane] % 8)
      return wave.fault("a transposing read is not aligned to 8 bytes", address[lane]);
    if (const u8 *data = read_lds(wave, address[lane], 8))
      __builtin_memcpy(reinterpret_cast<u8 *>(matrices) + 8 * lane, data, 8);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    Element column[kRows];
    for (int row = 0; row < kRows; ++row)
      column[row] = matrices[lane / 16][row][lane % 16];
    to_registers(wave, in.operands[0].index, lane, {8}, reinterpret_cast<u8 *>(column));
  }
  count_conflicts(wave, Access::kRead, address, 8);
  wave.issue(kLds, in.operands[0]);
}

template <bool kReturns> void lds_atomic(Wave &wave, const Instruction &in) {
  const Lanes<u32> address = lds_addresses(wave, in.operands[kReturns], in.offset);
  const Lanes<u32> data = dwords(wave, in.operands[kReturns + 1]);
  for_each_lane(wave.exec(), [&](int lane) {
    if (u8 *place = claim_lds(wave, kLds, address[lane], 4, true)) {
      const u32 old = update(Atomic(in.variant), place, data[lane]);
      if (kReturns)
        wave.v[in.operands[0].index][lane] = old;
    }
  });
  count_conflicts(wave, Access::kWrite, address, 4);
  wave.issue(kLds, kReturns ? in.operands[0] : Operand{});
}

inline void add_lds(Table &t) {
  struct Named {
    const char *name;
    Transfer transfer;
  };
  constexpr auto kLow = Transfer::kLow, kHigh = Transfer::kHigh, kWhole = Transfer::kWhole;
  constexpr Named kBothWays[] = {{"_b32", {4}},
                                 {"_b64", {8}},
                                 {"_b96", {12}},
                                 {"_b128", {16}},
                                 {"2_b32", {4, false, kWhole, 1}},
                                 {"2_b64", {8, false, kWhole, 1}},
                                 {"2st64_b32", {4, false, kWhole, 64}},
                                 {"2st64_b64", {8, false, kWhole, 64}}};
  constexpr Named kReads[] = {{"u8", {1}},
                              {"i8", {1, true}},
                              {"u16", {2}},
                              {"i16", {2, true}},
                              {"u16_d16", {2, false, kLow}},
                              {"u16_d16_hi", {2, false, kHigh}}};
  constexpr Named kWrites[] = {{"b8", {1}},
                               {"b16", {2}},
                               {"b8_d16_hi", {1, false, kHigh}},
                               {"b16_d16_hi", {2, false, kHigh}}};
  for (const auto [name, transfer] : kBothWays) {
    const char *offsets = transfer.pair_stride ? "offsets" : "offset";
    t.add({lds_read, offsets, transfer, kLds}, "ds_read", name);
    t.add({lds_write, offsets, transfer}, "ds_write", name);
  }
  for (const auto [name, transfer] : kReads)
    t.add({lds_read, "offset", transfer, kLds}, "ds_read_", name);
  for (const auto [name, transfer] : kWrites)
    t.add({lds_write, "offset", transfer}, "ds_write_", name);
  t.add({lds_read_transposed<u16>, "offset", 0, kLds}, "ds_read_b64_tr_b16");
  t.add({lds_read_transposed<u8>, "offset", 0, kLds}, "ds_read_b64_tr_b8");

  constexpr struct {
    const char *name, *type;
    Atomic atomic;
  } kAtomics[] = {{"add", "u32", kAdd},       {"add", "f32", kAddFloat}, {"min", "i32", kMinSigned},
                  {"max", "i32", kMaxSigned}, {"min", "u32", kMin},      {"max", "u32", kMax},
                  {"and", "b32", kAnd},       {"or", "b32", kOr},        {"xor", "b32", kXor}};
  for (const auto [name, type, atomic] : kAtomics) {
    t.add({lds_atomic<false>, "offset", atomic}, "ds_", name, "_", type);
    t.add({lds_atomic<true>, "offset", atomic, kLds}, "ds_", name, "_rtn_", type);
  }
}

} // namespace emulator
