#include "ops/registry.h"

#include <torch/csrc/stable/ops.h>

#include <iostream>
#include <unordered_map>
#include <utility>

#include "common/errors.h"
#include "ops/hooks.h"
#include "runtime/fork.h"

namespace trtcore::ops {
namespace {

using Sites = std::unordered_map<std::string, std::shared_ptr<Site>>;

void print_warning(const std::string& message) { std::cerr << "trtcore: " << message << '\n'; }

struct Registry {
  // Held while a plan tensor's storage is read or replaced.
  std::mutex adoption;
  // Guards the containers. A storage deleter takes it, so nothing is loaded or destroyed under it.
  std::mutex mutex;
  std::unordered_map<const void*, Sites> by_address;
  std::vector<Sites> retired;
  std::unordered_map<std::string, std::weak_ptr<runtime::Engine>> by_content;
  std::atomic<void (*)()> scheduler = release_retired;
  std::atomic<void (*)(const std::string&)> warning_handler = print_warning;
};

// Never destroyed: at exit, CUDA and Python may be gone before it.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

// A forked child leaves its engines alone, since they belong to its parent's CUDA context.
void retire(const void* address) {
  if (runtime::is_forked()) return;
  {
    const std::scoped_lock lock(registry().mutex);
    auto entry = registry().by_address.extract(address);
    if (entry.empty()) return;
    registry().retired.push_back(std::move(entry.mapped()));
  }
  registry().scheduler.load()();
}

// The stable ABI has no custom classes and no weak references. To learn when a plan dies, its tensor is
// pointed at a new storage over the same bytes, whose deleter owns the old one.
void adopt(const Tensor& plan) {
  using torch::stable::detail::from;
  std::array<StableIValue, 2> stack{from(plan)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::detach", "", stack.data(), TORCH_ABI_VERSION));
  const Tensor watched = torch::stable::from_blob(
      plan.data_ptr(), plan.sizes(), plan.strides(), plan.device(), plan.scalar_type(),
      [owner = torch::stable::detail::to<Tensor>(stack[0])](void* address) { retire(address); });
  stack = {from(plan), from(watched)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::set_data", "", stack.data(), TORCH_ABI_VERSION));
}

}  // namespace

Site::Site(const std::string& signature)
    : text_(signature), signature_(std::make_shared<runtime::Signature>(runtime::Signature::parse(signature))) {}

Site::Site(const Site& following, runtime::Device device) : text_(text(following.text_, "\n", device)) {
  auto signature = std::make_shared<runtime::Signature>(*following.signature_);
  signature->device = device;
  if (device.type == runtime::Device::Type::Cpu) signature->driver = runtime::kReferenceDriver;
  signature_ = std::move(signature);
}

Site& Site::placed(std::vector<Tensor>& inputs) {
  if (!signature_->follows) return *this;
  const auto device = inputs.empty() ? std::nullopt : device_of(inputs.back());
  if (!device) throw LoadError("a compiled module must be on an NVIDIA GPU or on the CPU");
  inputs.pop_back();
  const std::scoped_lock placing(placing_);
  for (Site& site : by_device_) {
    if (site.signature().device == *device) return site;
  }
  return by_device_.emplace_back(*this, *device);
}

runtime::Engine& Site::engine(const Tensor& plan) {
  const std::scoped_lock loading(loading_);
  if (engine_) return *engine_;
  release_retired();
  const Tensor bytes = conform(plan, DType::UInt8, {});
  const auto parsed =
      runtime::Plan::parse({static_cast<const std::byte*>(bytes.data_ptr()), static_cast<std::size_t>(bytes.numel())});
  const std::string key = parsed.digest + text_;
  {
    const std::scoped_lock lock(registry().mutex);
    std::erase_if(registry().by_content, [](const auto& entry) { return entry.second.expired(); });
    engine_ = registry().by_content[key].lock();
  }
  if (!engine_) {
    engine_ = std::make_shared<runtime::Engine>(parsed, signature_, allocator(signature_->device));
    const std::scoped_lock lock(registry().mutex);
    registry().by_content[key] = engine_;
  }
  return *engine_;
}

std::shared_ptr<Site> site_for(const Tensor& plan, const std::string& signature) {
  runtime::refuse_if_forked();
  const std::scoped_lock adoption(registry().adoption);
  const void* const address = plan.data_ptr();
  bool adopted = false;
  {
    const std::scoped_lock lock(registry().mutex);
    if (const auto sites = registry().by_address.find(address); sites != registry().by_address.end()) {
      if (const auto site = sites->second.find(signature); site != sites->second.end()) return site->second;
      adopted = true;
    }
  }
  if (dtype_of(plan) != DType::UInt8 || plan.numel() == 0) throw LoadError("this is not a trtcore plan");
  auto site = std::make_shared<Site>(signature);
  if (!adopted) adopt(plan);
  const std::scoped_lock lock(registry().mutex);
  return registry().by_address[address][signature] = std::move(site);
}

void set_warning_handler(void (*handler)(const std::string&)) {
  registry().warning_handler = handler != nullptr ? handler : print_warning;
}

void warn(const std::string& message) { registry().warning_handler.load()(message); }

void set_release_scheduler(void (*scheduler)()) { registry().scheduler = scheduler; }

void release_retired() {
  if (runtime::is_forked()) return;
  std::vector<Sites> retired;
  const std::scoped_lock lock(registry().mutex);
  // The lock is released before `retired` is destroyed.
  retired.swap(registry().retired);
}

void release_all() {
  if (runtime::is_forked()) return;
  {
    const std::scoped_lock lock(registry().mutex);
    for (auto& [address, sites] : registry().by_address) registry().retired.push_back(std::exchange(sites, {}));
  }
  release_retired();
}

}  // namespace trtcore::ops
