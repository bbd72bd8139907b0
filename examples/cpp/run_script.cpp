// Runs a scripted module's engines in a process with no Python:
//
//   run_script model.ts 2 3 224 224
//
// The input is a float32 tensor of that shape, which runs evenly from -1 to 1.
#include <ATen/ops/linspace.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <string>
#include <vector>

int main(int count, char** arguments) {
  if (count < 3) {
    std::cerr << "usage: run_script FILE SIZE...\n";
    return 2;
  }
  try {
    std::vector<std::int64_t> shape;
    for (int index = 2; index < count; ++index) shape.push_back(std::stoll(arguments[index]));

    const at::Device gpu(at::kCUDA, 0);
    torch::jit::Module module = torch::jit::load(arguments[1], gpu);
    const at::Tensor input = at::linspace(-1, 1, c10::multiply_integers(shape)).view(shape).to(gpu);
    const at::IValue result = module.forward({input});

    const auto outputs = result.isTuple() ? result.toTupleRef().elements().vec() : std::vector{result};
    for (const at::IValue& output : outputs) {
      const at::Tensor& tensor = output.toTensor();
      std::cout << "shape " << tensor.sizes() << " norm " << tensor.norm().item<double>() << '\n';
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
