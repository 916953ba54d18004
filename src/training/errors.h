#pragma once

#include "shoal/error.h"

namespace shoal::training {

// A fault with one parameter. Only the caller knows its name, which goes where the text has "{}".
class ParameterError : public Error {
 public:
  ParameterError(int parameter, const std::string& text)
      : Error(ErrorKind::mismatch, text), parameter_(parameter) {}

  [[nodiscard]] int parameter() const { return parameter_; }

 private:
  int parameter_;
};

}  // namespace shoal::training
