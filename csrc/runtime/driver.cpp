#include "runtime/driver.h"

#include <map>
#include <mutex>
#include <numeric>

#include "common/errors.h"

namespace trtcore::runtime {
namespace {

struct Factories {
  std::mutex mutex;
  std::map<std::string, DriverFactory> by_name;
};

// Never destroyed: a factory may belong to an interpreter that is gone by then.
Factories& factories() {
  static auto* const all = new Factories;
  return *all;
}

}  // namespace

std::size_t Buffer::bytes() const {
  return item_size(binding->dtype) * std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

void register_driver(const std::string& name, DriverFactory factory) {
  const std::scoped_lock lock(factories().mutex);
  factories().by_name[name] = std::move(factory);
}

std::unique_ptr<Driver> load_driver(const Plan& plan, const Signature& signature) {
  DriverFactory factory;
  {
    const std::scoped_lock lock(factories().mutex);
    factory = factories().by_name[signature.actual_driver()];
  }
  if (!factory) {
    throw LoadError("this process has no '", signature.actual_driver(),
                    "' driver. In Python, import trtcore first. In C++, ",
                    "load the module onto a GPU, and link a libtrtcore that was built with TensorRT_ROOT.");
  }
  return factory(plan, signature);
}

}  // namespace trtcore::runtime
