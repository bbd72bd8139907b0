// Ties loaded engines to the plan tensors that the operators are called with.
#pragma once

#include <atomic>
#include <list>
#include <mutex>

#include "ops/tensors.h"
#include "runtime/engine.h"

namespace trtcore::ops {

// What is kept for one plan tensor and one signature.
class Site {
 public:
  explicit Site(const std::string& signature);
  // The site of a signature that follows, for one device. On the CPU its driver is the reference executor.
  Site(const Site& following, runtime::Device device);

  const runtime::Signature& signature() const { return *signature_; }
  // Loads the plan on first use, or shares an engine that has the same digest and signature.
  runtime::Engine& engine(const Tensor& plan);
  // Where the signature follows, takes the last tensor off and gives the site for its device; else this site.
  Site& placed(std::vector<Tensor>& inputs);
  // True the first time only.
  bool first_move() { return !moved_.exchange(true); }

 private:
  std::string text_;
  std::shared_ptr<const runtime::Signature> signature_;
  std::mutex placing_;
  std::mutex loading_;
  std::shared_ptr<runtime::Engine> engine_;
  std::atomic<bool> moved_ = false;
  std::list<Site> by_device_;
};

// The site lives until the tensor's storage is freed.
std::shared_ptr<Site> site_for(const Tensor& plan, const std::string& signature);

}  // namespace trtcore::ops
