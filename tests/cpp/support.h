#pragma once

#include <gtest/gtest.h>

#include <string>

#include "common/errors.h"

namespace trtcore {

// Passes if `work` throws an E whose message holds every fragment.
template <class E, class Work>
testing::AssertionResult fails_with(const Work& work, std::initializer_list<std::string> fragments) {
  try {
    work();
  } catch (const E& error) {
    for (const std::string& fragment : fragments) {
      if (error.message().find(fragment) != std::string::npos) continue;
      return testing::AssertionFailure() << "'" << fragment << "' is not in: " << error.message();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace trtcore
