#include <algorithm>
#include <cmath>
#include <sstream>

#include "graph/large_constants.h"
#include "graph/precision.h"

namespace trtcore::graph {
namespace {

// Calibration sees a sample, so computed values must stay this far below the largest number.
constexpr double kHeadroom = 4;
constexpr double kLargestFloat16 = 65504;

// Why a value is worth float32: not at all; because nothing has rounded it yet; or because the source says so.
enum class Claim : std::uint8_t { None, Exact, Explicit };

// The work that lower precision is for.
bool is_heavy(const Node& node) {
  static const std::set<std::string_view> heavy{"addmm",
                                                "baddbmm",
                                                "bmm",
                                                "convolution",
                                                "gru",
                                                "linear",
                                                "lstm",
                                                "matmul",
                                                "mm",
                                                "mv",
                                                "rnn_relu",
                                                "rnn_tanh",
                                                "scaled_dot_product_attention"};
  return heavy.contains(family(node));
}

bool accumulates(const Node& node) {
  static const std::set<std::string_view> sums{
      "cumprod", "cumsum", "linalg_vector_norm", "logcumsumexp", "mean", "prod", "std", "sum", "var", "var_mean"};
  return sums.contains(family(node));
}

class Chooser {
 public:
  Chooser(Graph& graph, const PrecisionRequest& request)
      : graph_(graph),
        request_(request),
        claims_(graph.values.size(), Claim::Exact),
        reachable_(follow_large_constants(graph, request.peaks, kLargestFloat16 / kHeadroom)) {
    for (std::size_t id = 0; id < claims_.size(); ++id) {
      if (!graph.values[id].constant) continue;
      claims_[id] = after_cast(static_cast<int>(id), Claim::None);
    }
    for (const Node& node : graph.nodes) {
      if (accumulates(node)) std::ranges::copy(node.inputs(), std::inserter(summed_, summed_.end()));
    }
  }

  // Gives why the range of its values keeps the node in float32, or why it cannot be quantised.
  std::string choose(Node& node, bool kept) {
    const std::vector<int> inputs = floats(node.inputs());
    const std::vector<int> outputs = floats(node.outputs);
    const Claim claim = claim_of(node, inputs);
    const bool wide = claim != Claim::None || follows_inputs(node, inputs) || !narrows(node, outputs) ||
                      is_idle_cast(outputs, inputs) || is_softmax_of_wide(node, inputs);
    std::string reason = wide || kept ? "" : range_problem(node, inputs, outputs);
    node.treatment = {};
    if (!wide && !kept && reason.empty()) node.treatment.narrow = request_.narrow;
    if (!kept && reason.empty() && claim != Claim::Explicit)
      reason = choose_quantization(graph_, node, request_.format);
    for (const int id : outputs) claims_[id] = after_cast(id, claim);
    if (node.treatment.narrow != DType::Float32) narrow_.insert(outputs.begin(), outputs.end());
    return reason;
  }

 private:
  std::vector<int> floats(std::vector<int> ids) const {
    std::erase_if(ids, [&](int id) { return graph_.values[id].dtype != DType::Float32; });
    return ids;
  }

  bool is_computed(int id) const { return !graph_.values[id].constant; }
  double peak(int id) const { return request_.peaks.contains(id) ? request_.peaks.at(id) : 0; }

  // What the node's results inherit. A node with a claim computes in float32.
  Claim claim_of(const Node& node, const std::vector<int>& inputs) const {
    if (inputs.empty()) return Claim::Exact;
    Claim weakest = Claim::Explicit;
    bool any = false;
    for (const int id : inputs) {
      if (!is_computed(id) && !is_heavy(node)) continue;
      weakest = std::min(weakest, claims_[id]);
      any = true;
    }
    if (is_heavy(node)) return weakest == Claim::Explicit ? weakest : Claim::None;
    const bool delicate = accumulates(node) || is_summed_square(node) || has_tiny_number(node, inputs);
    return std::max(any ? weakest : Claim::None, delicate ? Claim::Exact : Claim::None);
  }

  // Light work takes the widest of its operands, as it would in PyTorch.
  bool follows_inputs(const Node& node, const std::vector<int>& inputs) const {
    return !is_heavy(node) &&
           std::ranges::any_of(inputs, [&](int id) { return is_computed(id) && claims_[id] != Claim::None; });
  }

  // A node that compares, or reads bits, has no float result to narrow.
  bool narrows(const Node& node, const std::vector<int>& outputs) const {
    return request_.narrow != DType::Float32 && !outputs.empty() && node.op != "aten.view.dtype";
  }

  // The mark of a cast must round nothing itself.
  bool is_idle_cast(const std::vector<int>& outputs, const std::vector<int>& inputs) const {
    return request_.casts.contains(outputs.front()) && !narrow_.contains(inputs.front());
  }

  // Its input may hold a mask that the caller added, of which the examples say nothing. Its result always fits.
  bool is_softmax_of_wide(const Node& node, const std::vector<int>& inputs) const {
    return family(node) == "_softmax" && !inputs.empty() && !narrow_.contains(inputs.front());
  }

  Claim after_cast(int id, Claim claim) const {
    if (!request_.casts.contains(id)) return claim;
    const Cast cast = request_.casts.at(id);
    if (claim == Claim::Explicit && cast != Cast::Widens) return Claim::None;
    return cast == Cast::Restores ? claim : Claim::Explicit;
  }

  bool is_summed_square(const Node& node) const {
    const bool squares =
        family(node) == "pow" || (family(node) == "mul" && node.operand("self") == node.operand("other"));
    return squares && summed_.contains(node.outputs.front());
  }

  double smallest() const { return request_.narrow == DType::Float16 ? 0x1p-14 : 0x1p-126; }
  double largest() const { return request_.narrow == DType::Float16 ? kLargestFloat16 : 0x1.fep127; }

  // Such as the epsilon that guards a division. Normalisations add their own in float32.
  bool has_tiny_number(const Node& node, const std::vector<int>& inputs) const {
    const auto is_tiny = [&](double number) { return number != 0 && std::abs(number) < smallest(); };
    for (const auto& [name, argument] : node.arguments) {
      const auto* number = std::get_if<double>(&argument.value);
      if (number != nullptr && name != "eps" && is_tiny(*number)) return true;
    }
    return std::ranges::any_of(
        inputs, [&](int id) { return !is_computed(id) && volume(graph_.values[id].shape) == 1 && is_tiny(peak(id)); });
  }

  std::string range_problem(const Node& node, std::vector<int> inputs, const std::vector<int>& outputs) const {
    std::erase(inputs, node.operand("attn_mask"));
    for (const int id : outputs) {
      if (!fits(id)) return describe("its result", peak(id));
    }
    for (const int id : inputs) {
      if (!fits(id)) return describe(is_computed(id) ? "an input" : "a constant", peak(id));
    }
    for (const auto& [name, argument] : node.arguments) {
      if (magnitude(name, argument) > largest()) return describe("a number", magnitude(name, argument));
    }
    inputs.insert(inputs.end(), outputs.begin(), outputs.end());
    for (const int id : inputs) {
      if (reachable_.contains(id) && reachable_.at(id) > largest() / kHeadroom) {
        return describe("a constant that other inputs can bring here", reachable_.at(id));
      }
    }
    return {};
  }

  bool fits(int id) const {
    if (!is_computed(id)) return peak(id) <= largest();
    return peak(id) == 0 || (peak(id) >= smallest() && peak(id) <= largest() / kHeadroom);
  }

  std::string describe(std::string_view what, double value) const {
    std::ostringstream text;
    text.precision(3);
    if (std::abs(value) < 1) {
      text << what << " stays below " << value << ", where " << request_.narrow << " loses digits";
    } else {
      text << what << " reaches " << std::abs(value) << ", and " << request_.narrow << " ends at ";
      text.precision(5);
      text << largest();
    }
    return text.str();
  }

  Graph& graph_;
  const PrecisionRequest& request_;
  std::vector<Claim> claims_;
  std::map<int, double> reachable_;
  std::set<int> summed_;
  std::set<int> narrow_;
};

}  // namespace

std::map<int, std::string> choose_treatments(Graph& graph, const PrecisionRequest& request) {
  Chooser chooser(graph, request);
  std::map<int, std::string> reasons;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    std::string reason = chooser.choose(graph.nodes[index], request.kept.contains(index));
    if (!reason.empty()) reasons[index] = std::move(reason);
  }
  return reasons;
}

}  // namespace trtcore::graph
