// Runs a package of energy and forces: `loader model.pt2 cpu < system`. It needs neither Python nor stp.
// A system is the numbers of atoms and edges, then the positions, species, senders and receivers.

#include <ATen/core/Tensor.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <vector>

template <typename Number>
at::Tensor next(int64_t count, const at::Device& device) {
  std::vector<Number> numbers(count);
  for (Number& number : numbers) std::cin >> number;
  return at::tensor(numbers).to(device);
}

int main(int argc, char** argv) {
  int64_t atoms, edges;
  if (argc != 3 || !(std::cin >> atoms >> edges)) {
    std::cerr << "usage: loader PACKAGE DEVICE < SYSTEM\n";
    return 2;
  }
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  at::Device device(argv[2]);
  std::vector<at::Tensor> inputs = {next<float>(3 * atoms, device).view({atoms, 3}), next<int64_t>(atoms, device),
                                    next<int64_t>(edges, device), next<int64_t>(edges, device)};
  std::cout.precision(9);
  for (const at::Tensor& output : model.run(inputs)) {
    at::Tensor values = output.cpu().contiguous();
    for (int64_t n = 0; n < values.numel(); ++n) std::cout << values.data_ptr<float>()[n] << "\n";
  }
}
