// The autograd node that packs one lane's gradients of one group, with no Python. weights/reducer.py has the whole graph,
// and this node's twin in Python.
#pragma once
#include <ATen/ATen.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>
#include <mutex>

namespace dpfast {

using Tensors = std::vector<at::Tensor>;
using Ints = std::vector<int64_t>;

// Python holds such an object as an empty tensor, which is far cheaper to pass to an op than a bound class.
struct Held : c10::BackendMeta {
  c10::intrusive_ptr<c10::BackendMeta> clone(const c10::intrusive_ptr<c10::BackendMeta>&) const override { return {}; }
};

inline at::Tensor handle_of(c10::intrusive_ptr<Held> object) {
  at::Tensor handle = at::detail::empty_cpu({0}, at::kByte);
  handle.unsafeGetTensorImpl()->set_backend_meta(std::move(object));
  return handle;
}

template <class T>
c10::intrusive_ptr<T> held_by(const at::Tensor& handle) {
  auto* object = dynamic_cast<T*>(handle.unsafeGetTensorImpl()->get_backend_meta());
  TORCH_CHECK(object, "dpfast: this tensor is no handle of that kind.");
  return c10::intrusive_ptr<T>::reclaim_copy(object);
}

// As `GradientGroup`. `forms` are meta tensors, each with its place in the flat tensor as its storage offset.
struct Group : Held {
  Ints positions;
  Tensors forms;
  int64_t length = 0;
  bool travels_as_is = false;
};

// What the lanes have brought in each backward pass. An event stands for a lane and its stream.
struct Inbox : Held {
  struct Pass {
    std::map<int64_t, at::Tensor> flats;
    std::vector<std::pair<int64_t, Tensors>> unpacked;  // missing, sparse, or to be differentiated again
  };

  c10::intrusive_ptr<Group> group;
  std::mutex mutex;
  std::map<int, Pass> passes;
};

class Pack : public torch::autograd::Node {
 public:
  // The engine runs the ready node with the highest number first.
  Pack(c10::intrusive_ptr<Inbox> inbox, at::Tensor token, int64_t event)
      : Node(uint64_t{1} << 63, {torch::autograd::impl::gradient_edge(token)}),
        inbox_(std::move(inbox)), token_(std::move(token)), event_(event) {}

  std::string name() const override { return "dpfast::Pack"; }

  Tensors apply(Tensors&& grads) override {
    const int id = torch::autograd::get_current_graph_task_id();
    if (c10::GradMode::is_enabled() || !std::all_of(grads.begin(), grads.end(), is_plain)) {
      std::lock_guard lock(inbox_->mutex);
      inbox_->passes[id].unpacked.emplace_back(event_, std::move(grads));
      return Tensors(1);
    }
    at::Tensor flat = flatten(std::move(grads)), earlier;
    {
      std::lock_guard lock(inbox_->mutex);
      if (const auto [place, is_new] = inbox_->passes[id].flats.try_emplace(event_, flat); !is_new) earlier = place->second;
    }
    if (earlier.defined()) earlier.add_(flat);
    const auto* cuda = c10::impl::getDeviceGuardImpl(flat.device().type());
    void* event = reinterpret_cast<void*>(event_);
    cuda->record(&event, cuda->getStream(flat.device()), flat.device().index(), c10::EventFlag::PYTORCH_DEFAULT);
    return Tensors(1);
  }

 private:
  static bool is_plain(const at::Tensor& grad) {
    return grad.defined() && grad.layout() == c10::kStrided && !grad.key_set().has(c10::DispatchKey::Python) &&
           !grad._is_zerotensor() && !grad.is_conj() && !grad.is_neg() && grad.has_storage();
  }

  at::Tensor flatten(Tensors grads) const {
    const Group& group = *inbox_->group;
    if (group.travels_as_is && grads[0].strides() == group.forms[0].strides()) {
      // Once autograd's reference has gone, the count shows whether anything else, such as a hook, holds this memory.
      grads[0] = grads[0].variable_data();
      if (grads[0].storage().use_count() == 1 && grads[0].storage().nbytes() == grads[0].nbytes())
        return grads[0].as_strided({group.length}, {1}).variable_data();
    }
    at::Tensor flat = at::empty({group.length}, grads[0].options());
    Tensors places;
    for (const at::Tensor& form : group.forms)
      places.push_back(flat.as_strided(form.sizes(), form.strides(), form.storage_offset()));
    at::_foreach_copy_(places, grads);
    return flat;
  }

  const c10::intrusive_ptr<Inbox> inbox_;
  const at::Tensor token_;  // a later call can join the reduction for as long as this lives
  const int64_t event_;
};

// Nodes have been held by a shared_ptr in some releases, and by an intrusive_ptr in others.
template <class Pointer = decltype(torch::autograd::Edge::function), class... Arguments>
Pointer make_pack(Arguments&&... arguments) {
  using Made = std::conditional_t<sizeof(Pointer) != 0, Pack, Pointer>;  // so that the other branch is not compiled
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>)
    return std::make_shared<Made>(std::forward<Arguments>(arguments)...);
  else
    return c10::make_intrusive<Made>(std::forward<Arguments>(arguments)...);
}

inline at::Tensor new_group(Ints positions, Tensors forms, int64_t length, bool travels_as_is) {
  auto group = c10::make_intrusive<Group>();
  group->positions = std::move(positions), group->forms = std::move(forms);
  group->length = length, group->travels_as_is = travels_as_is;
  return handle_of(std::move(group));
}

inline Tensors new_inboxes(Tensors groups) {
  for (at::Tensor& own : groups) {
    auto inbox = c10::make_intrusive<Inbox>();
    inbox->group = held_by<Group>(own);
    own = handle_of(std::move(inbox));
  }
  return groups;
}

// Puts in each group's places new tensors over the same memory, whose gradients go to its inbox on the current stream.
// Those of the user's own weights share their version counters, so that autograd notices a step that comes too early.
inline Tensors attach(Tensors weights, bool are_users, const Tensors& inboxes, const Tensors& tokens, const Ints& events) {
  for (size_t i = 0; i < inboxes.size(); ++i) {
    const auto inbox = held_by<Inbox>(inboxes[i]);
    const auto node = make_pack(inbox, tokens.at(i), events.at(i));
    for (const int64_t position : inbox->group->positions) {
      at::Tensor& weight = weights.at(position);
      weight = are_users ? weight.tensor_data() : weight.variable_data();
      torch::autograd::set_history(weight, node);
    }
  }
  return weights;
}

// In a backward pass: the events and flat tensors that it has brought, and the events and gradients that are not packed.
inline std::tuple<Ints, Tensors, Ints, c10::List<std::optional<at::Tensor>>> collect(const at::Tensor& handle) {
  const auto inbox = held_by<Inbox>(handle);
  std::unique_lock lock(inbox->mutex);
  const auto entry = inbox->passes.extract(torch::autograd::get_current_graph_task_id());
  lock.unlock();
  std::tuple<Ints, Tensors, Ints, c10::List<std::optional<at::Tensor>>> found;
  if (entry.empty()) return found;
  for (const auto& [event, flat] : entry.mapped().flats) std::get<0>(found).push_back(event), std::get<1>(found).push_back(flat);
  for (const auto& [event, grads] : entry.mapped().unpacked) {
    std::get<2>(found).push_back(event);
    for (const at::Tensor& grad : grads) std::get<3>(found).push_back(grad.defined() ? std::optional(grad) : std::nullopt);
  }
  return found;
}

}  // namespace dpfast
