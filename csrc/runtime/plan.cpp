#include "runtime/plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "common/errors.h"

namespace trtcore::runtime {
namespace {

static_assert(std::endian::native == std::endian::little, "plans are little-endian");

constexpr std::array kMagic{'t', 'r', 't', 'c', 'p', 'l', 'a', 'n'};
constexpr std::uint64_t kVersion = 1;
constexpr std::array kSections{&Plan::about, &Plan::engine, &Plan::network, &Plan::weights};

struct Header {
  std::array<char, kMagic.size()> magic;
  std::uint64_t version;
  std::array<char, Plan::kDigestBytes> digest;
  std::array<std::uint64_t, kSections.size()> lengths;
};

}  // namespace

Plan Plan::parse(Bytes bytes) {
  Header header{};
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  if (header.magic != kMagic) throw LoadError("this is not a trtcore plan");
  if (header.version > kVersion)
    throw LoadError("the plan has version ", header.version, "; upgrade trtcore to run it");

  Plan plan;
  plan.digest.assign(header.digest.begin(), header.digest.end());
  Bytes rest = bytes.subspan(sizeof header);
  for (std::size_t index = 0; index < kSections.size(); ++index) {
    const std::uint64_t length = header.lengths.at(index);
    if (length > rest.size()) throw LoadError("the plan is truncated");
    plan.*kSections.at(index) = rest.first(length);
    rest = rest.subspan(length);
  }
  if (!rest.empty()) throw LoadError("the plan has ", rest.size(), " bytes too many");
  return plan;
}

std::string Plan::header(const std::string& digest, const std::array<std::uint64_t, 4>& lengths) {
  if (digest.size() != kDigestBytes) throw std::logic_error("the digest of a plan has the wrong size");
  Header header{kMagic, kVersion, {}, lengths};
  std::ranges::copy(digest, header.digest.begin());
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

}  // namespace trtcore::runtime
