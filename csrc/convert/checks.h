// The conditions on values under which PyTorch raises an error, and the flag by which an engine reports them.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "network/layers.h"

namespace trtcore::convert {

// Whether an operator counts a negative index from the end.
enum class Negative : std::uint8_t { Refused, FromEnd };

// The checks of one network. A converter must still be safe where they fail, since the engine runs on.
class Checks {
 public:
  explicit Checks(const SymbolRanges& symbols) : symbols_(symbols) {}

  // Starts the messages of the checks that are added from now on.
  void set_preface(const std::string& preface) { preface_ = preface; }
  // Notes what is certain about a tensor's elements, which may save a check.
  void note(const net::Tensor& x, const graph::ValueRange& range) { ranges_[x.id] = range; }

  // Refuses the call if any element of `wrong` is true. `problem` says what is wrong then.
  void refuse_if(const net::Tensor& wrong, const std::string& problem);
  // Refuses the call unless every element of `holds` is true.
  void require_all(const net::Tensor& holds, const std::string& problem);
  // Refuses an index outside an axis of this length.
  void require_index(const net::Tensor& index, const Size& length, Negative negative);
  // Refuses an integer divisor of 0.
  void require_divisor(const net::Tensor& divisor);

  // One for each check, in order.
  const std::vector<std::string>& messages() const { return messages_; }
  // The number of the first check that fails, counted from 1, or -1. There must be a check.
  net::Tensor flag() const;

 private:
  // Where a check fails, and whether it fails anywhere.
  struct Failure {
    net::Tensor elements;
    net::Tensor any;
  };

  // Whether each check fails. Checks of one shape share a reduction, since each is a kernel, and a model may look ids
  // up in dozens of tables. Of those, only the first that fails is true.
  std::vector<net::Tensor> outcomes() const;
  bool is_known_within(const net::Tensor& x, const Size& low, const Size& high) const;

  const SymbolRanges& symbols_;
  std::string preface_;
  std::map<int, graph::ValueRange> ranges_;
  // A tensor that many operators use in one way is checked once.
  std::set<std::string> made_;
  std::vector<Failure> failures_;
  std::vector<std::string> messages_;
};

}  // namespace trtcore::convert
