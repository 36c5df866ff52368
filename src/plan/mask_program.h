// What is left of a mask when the band has taken its share: a postfix program in &, | and ~ over terms, each of which
// is one mask kind. The same program runs on any Boolean algebra: tile states, words of bits, or bounds on the keys.
// Its terms come from the tags that a plan keeps (tagged_mask.h), or straight from the kinds (direct_mask.h).
#pragma once

#include "core/portability.h"

namespace anymask::planning {

/// The deepest stack that a program may need. It takes 2^(n - 1) terms to need n.
inline constexpr int kProgramDepth = 8;

/// Push a term, negated or not, and then join the top two values `joins` times: the nth time by & if bit n of `ands` is
/// set, and otherwise by |.
struct Instruction {
  bool negated;
  uint8_t joins, ands;
};

/// `value_of(term, n)` gives the nth term's value. There is at least one.
template <int kDepth = kProgramDepth, class Term, class ValueOf>
ANYMASK_HD auto run_program(const Term* terms, int count, ValueOf value_of) {
  using Value = decltype(value_of(*terms, 0));
  // A stack of words is shifted, which keeps it in registers. Larger values would spill, so they are indexed instead.
  constexpr bool kShifts = sizeof(Value) <= 4;
  Value stack[kDepth] = {};
  ANYMASK_NO_UNROLL
  for (int n = 0, size = 0; n < count; ++n) {
    Value value = value_of(terms[n], n);
    const Instruction instruction = terms[n].instruction;
    if (instruction.negated) value = ~value;
    ANYMASK_NO_UNROLL
    for (int join = 0; join < instruction.joins; ++join) {
      const Value other = stack[kShifts ? 0 : --size];
      value = (instruction.ands >> join & 1) != 0 ? value & other : value | other;
      ANYMASK_UNROLL
      for (int level = 1; level < (kShifts ? kDepth : 1); ++level) stack[level - 1] = stack[level];
    }
    ANYMASK_UNROLL
    for (int level = kShifts ? kDepth - 1 : 0; level > 0; --level) stack[level] = stack[level - 1];
    stack[kShifts ? 0 : size++] = value;
  }
  return stack[0];
}

}  // namespace anymask::planning
