// What is left of a mask when the band has taken its share: a postfix program in &, | and ~ over terms, each of which
// is one mask kind. The same program runs on any Boolean algebra: tile states, words of bits, or bounds on the keys.
// Its terms come from the tags that a plan keeps (tagged_mask.h), or straight from the kinds (direct_mask.h).
#pragma once

#include "core/portability.h"
#include "plan/mask_tile.h"

namespace anymask::planning {

/// The deepest stack that a program may need. It takes 2^(n - 1) terms to need n.
inline constexpr int kProgramDepth = 8;

/// Push a term, negated or not, and then join the top two values `joins` times: the nth time by & if bit n of `ands` is
/// set, and otherwise by |.
struct Instruction {
  bool negated;
  uint8_t joins, ands;
};

/// A stack of words is shifted, which keeps it in registers. Larger values would spill, so they are indexed instead.
template <class Value, int kDepth>
class ProgramStack {
 public:
  ANYMASK_HD void push(const Value& value) {
    ANYMASK_UNROLL
    for (int level = kShifts ? kDepth - 1 : 0; level > 0; --level) values_[level] = values_[level - 1];
    values_[kShifts ? 0 : size_++] = value;
  }

  ANYMASK_HD Value pop() {
    const Value top = values_[kShifts ? 0 : --size_];
    ANYMASK_UNROLL
    for (int level = 1; level < (kShifts ? kDepth : 1); ++level) values_[level - 1] = values_[level];
    return top;
  }

 private:
  static constexpr bool kShifts = sizeof(Value) <= 4;
  Value values_[kDepth] = {};
  int size_ = 0;
};

/// Tile states share one register, since producer warps have few.
template <int kDepth>
class ProgramStack<TileState, kDepth> {
 public:
  ANYMASK_HD void push(TileState state) { states_ = states_ << 2 | state; }

  ANYMASK_HD TileState pop() {
    const auto top = static_cast<TileState>(states_ & 3);
    states_ >>= 2;
    return top;
  }

 private:
  uint32_t states_ = 0;
};

/// `value_of(term, n)` gives the nth term's value. There is at least one.
template <int kDepth = kProgramDepth, class Term, class ValueOf>
ANYMASK_HD auto run_program(const Term* terms, int count, ValueOf value_of) {
  using Value = decltype(value_of(*terms, 0));
  // The top of the stack is kept apart, so that a chain of one operator never touches the rest.
  ProgramStack<Value, kDepth - 1> below;
  Value top{};
  ANYMASK_NO_UNROLL
  for (int n = 0; n < count; ++n) {
    Value value = value_of(terms[n], n);
    const Instruction instruction = terms[n].instruction;
    if (instruction.negated) value = ~value;
    if (instruction.joins == 0 && n > 0) below.push(top);
    ANYMASK_NO_UNROLL
    for (int join = 0; join < instruction.joins; ++join) {
      if (join > 0) top = below.pop();
      value = (instruction.ands >> join & 1) != 0 ? value & top : value | top;
    }
    top = value;
  }
  return top;
}

}  // namespace anymask::planning
