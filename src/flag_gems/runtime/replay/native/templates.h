// Plans that hold for a range of sizes. A template is a plan's words, and the program that a planner left when it ran
// on symbolic sizes (symbolic.py). The program checks its guards, and computes the words that depend on the sizes.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <map>
#include <memory>

#include "plan.h"

namespace gems {

using Registers = c10::SmallVector<int64_t, 512>;

struct Template {
  struct Instruction {
    int64_t opcode, a, b, outcome;
    bool operator==(const Instruction&) const = default;
  };
  struct Patch {
    int64_t position, source;  // a word of the plan, and the register that has it
  };

  std::vector<Instruction> program;
  std::vector<Patch> patches;
  Words words;
  std::shared_ptr<const Plan> example;  // its guards on numbers and settings are those of every instance
  // Where to go on if the guard at some position has another outcome. The programs are the same up to there.
  std::map<std::pair<size_t, int64_t>, std::unique_ptr<Template>> branches;

  explicit Template(Reader in) : program(in.array<Instruction>()), patches(in.array<Patch>()), words(in.array()) {}
  int64_t bytes() const { return 32 * program.size() + 16 * patches.size() + 16 * words.size() + 512; }
};

// The templates of the calls whose keys differ only in their sizes.
class Family {
 public:
  // `registers` holds the call's distinct sizes. Null if no template passes its guards and `holds`.
  std::shared_ptr<Plan> instantiate(Registers& registers, c10::function_ref<bool(const Plan&)> holds);

  // Called when Python has to plan. Tracing costs several times as much, so it has to pay.
  bool is_worth_tracing(const Registers& sizes);

  void add(std::unique_ptr<Template> added);

 private:
  std::vector<std::unique_ptr<Template>> trees_;  // several where numbers or settings steered the planner
  Words last_sizes_;
  int64_t traces_ = 0, instances_ = 0;
};

}  // namespace gems
