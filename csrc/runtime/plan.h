#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace trtcore::runtime {

using Bytes = std::span<const std::byte>;

// The parts of a plan, which point into its bytes. docs/file-format.md has the layout.
struct Plan {
  static constexpr std::size_t kDigestBytes = 32;

  // Throws LoadError unless `bytes` is a whole plan of a known version.
  static Plan parse(Bytes bytes);
  // The start of a plan whose sections, which follow it in the order below, have these lengths.
  static std::string header(const std::string& digest, const std::array<std::uint64_t, 4>& lengths);

  // An opaque SHA-256. Plans with one digest share an engine.
  std::string digest;
  // JSON that says what built the engine.
  Bytes about;
  // What TensorRT serialised.
  Bytes engine;
  // The network as JSON and its weights as safetensors, from which the engine can be built again.
  Bytes network;
  Bytes weights;
};

}  // namespace trtcore::runtime
