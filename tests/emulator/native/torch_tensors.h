// Passing tensors, dense and sparse, between cuda:0 and the CPU kernels that do its work.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>

#include "torch_device.h"

namespace emulator {

using at::Tensor;
using Convert = std::function<Tensor(const Tensor &)>;

inline bool on_card(const Tensor &tensor) { return tensor.defined() && tensor.is_cuda(); }

// The dense tensors that hold its data.
inline std::vector<Tensor> parts(const Tensor &tensor) {
  switch (tensor.layout()) {
    case c10::kStrided: return {tensor};
    case c10::kSparse: return {tensor._indices(), tensor._values()};
    case c10::kSparseCsr:
    case c10::kSparseBsr: return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    default: return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
  }
}

inline Tensor map_parts(const Tensor &tensor, const Convert &convert) {
  auto made = parts(tensor);
  for (auto &part : made) part = convert(part);
  if (tensor.layout() == c10::kStrided) return made[0];
  auto options = made.back().options().layout(tensor.layout());
  if (tensor.is_sparse())
    return at::_sparse_coo_tensor_unsafe(made[0], made[1], tensor.sizes(), options,
                                         tensor.is_coalesced());
  return at::_sparse_compressed_tensor_unsafe(made[0], made[1], made[2], tensor.sizes(), options);
}

inline Tensor laid_out_like(const Tensor &model, c10::DataPtr data, c10::Allocator *allocator) {
  auto key = data.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
  c10::Storage storage({}, model.storage().nbytes(), std::move(data), allocator, true);
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                       c10::DispatchKeySet(key), model.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                    model.storage_offset());
  made._set_conj(model.is_conj());
  made._set_neg(model.is_neg());
  return made;
}

// A CPU tensor at the same address. It does not own the memory, as a graph's node does not.
inline Tensor host_view(const Tensor &dense) {
  if (dense._is_zerotensor()) return dense.new_zeros(dense.sizes(), c10::Device(c10::kCPU));
  c10::DataPtr data(const_cast<void *>(dense.storage().data()), c10::Device(c10::kCPU));
  return laid_out_like(dense, std::move(data), c10::GetCPUAllocator());
}

inline Tensor garbage_on_card(const Tensor &dense) {
  return laid_out_like(dense, allocator.allocate(dense.storage().nbytes()), &allocator);
}

inline Tensor copy_on_card(const Tensor &dense) {
  auto made = garbage_on_card(dense);
  if (size_t bytes = dense.storage().nbytes())
    std::memcpy(made.storage().mutable_data(), dense.storage().data(), bytes);
  return made;
}

// A CPU tensor of the same layout in memory of its own, which holds `value` everywhere.
inline Tensor host_dummy(const Tensor &dense, int value) {
  auto *host = c10::GetCPUAllocator();
  auto made = laid_out_like(dense, host->allocate(dense.storage().nbytes()), host);
  return made.fill_(value);
}

// Applies `convert` to each tensor of an op's argument or result.
inline c10::IValue map_tensors(const c10::IValue &value, const Convert &convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), convert));
  return list;
}

inline std::vector<Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<Tensor> found;
  for (auto &value : values)
    map_tensors(value, [&](const Tensor &tensor) { return found.push_back(tensor), tensor; });
  return found;
}

}  // namespace emulator
