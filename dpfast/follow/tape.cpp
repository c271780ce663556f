// While the first lane runs the model's Python, a boxed fallback above autocast and autograd writes each outermost op on
// a tape. The other lanes' threads repeat the tape on their own tensors, without the GIL, and so build autograd graphs
// of their own. It needs no knowledge of any op. Whatever it cannot write down ends the tape, and the lanes run Python.
//
// This file uses torch's C++ internals, so build.py compiles it against the installed release. It needs no CUDA headers.
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/hash.h>
#include <torch/library.h>
#include <torch/version.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "packs.h"

namespace {

using dpfast::Ints;
using dpfast::Tensors;

constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;  // torch does not use it, and it is above autocast
constexpr int kWhole = -1;
constexpr int kWakeEvery = 16;            // ops. Waking the followers costs the first lane more than an op does
constexpr size_t kMostHostBytes = 1 << 20;  // of a CPU operand, which the tape must copy

// As `Ending` in tape.py.
enum Ending : int64_t { kTrusted, kUntried, kDiffers, kUnfinished };

struct Operand {
  int argument, member, slot;  // `member` is the position in a list, or kWhole
  bool requires_grad;
};

// A tensor of the first lane, as the place where each follower keeps its own, and a hash of the form that this must have.
struct Twin {
  int slot;
  size_t form;
};

struct Call {
  std::optional<c10::OperatorHandle> op;  // none at the end of the tape, where the operands are the outputs
  c10::SmallVector<c10::IValue, 6> arguments;
  c10::SmallVector<Operand, 4> operands;
  c10::SmallVector<Twin, 2> first_uses, results;  // the former are weights and inputs
  c10::SmallVector<int, 4> dead;                  // slots to free first
  std::vector<c10::IValue> read;                  // results that Python may branch on
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  at::ScalarType autocast_dtype = at::autocast::get_autocast_dtype(at::kCUDA);
  bool grad = c10::GradMode::is_enabled(), inference = c10::InferenceMode::is_enabled();
  bool starts_batch = false;
  std::atomic<Call*> next{nullptr};
};

// One writer and many readers, so the writer's cost does not grow with the lanes.
class Tape {
 public:
  ~Tape() {
    for (Call* call = head.next; call;) delete std::exchange(call, call->next.load());
  }

  void append(std::unique_ptr<Call> call) {
    call->starts_batch = !unannounced_++;
    Call* last = std::exchange(tail_, call.release());
    last->next.store(tail_, std::memory_order_release);
    if (++length_ <= kWakeEvery ? !(length_ & (length_ - 1)) : unannounced_ == kWakeEvery) announce();  // soon at first
  }

  void announce() {
    if (!std::exchange(unannounced_, 0)) return;
    RECORD_FUNCTION("dpfast_tape::announce", c10::ArrayRef<const c10::IValue>{});
    { std::lock_guard lock(mutex_); }
    more_.notify_all();
  }

  void close() {
    std::lock_guard lock(mutex_);
    is_closed_ = true;
    more_.notify_all();
  }

  // Null if the tape was closed before its end.
  const Call* after(const Call& call) {
    const Call* next = call.next.load(std::memory_order_acquire);
    if (!next) {
      std::unique_lock lock(mutex_);
      // From GCC 12, plain `wait` needs a newer libstdc++ than Anaconda's Python loads.
      while (!(next = call.next.load(std::memory_order_acquire)) && !is_closed_) more_.wait_for(lock, std::chrono::hours(1));
    }
    if (next && next->starts_batch) {
      RECORD_FUNCTION("dpfast_tape::resume", c10::ArrayRef<const c10::IValue>{});
    }
    return next;
  }

  Ints written, trusted;  // the weights that forward writes to, and the paths on which a follower has matched Python
  Tensors inboxes, tokens;
  Call head;
  c10::Device home = c10::kCPU;  // set before the first call is appended
  int64_t path = 0;              // and this before the last

 private:
  Call* tail_ = &head;
  int length_ = 0, unannounced_ = 0;
  bool is_closed_ = false;
  std::mutex mutex_;
  std::condition_variable more_;
};

size_t form_of(const at::Tensor& tensor, bool with_strides) {
  size_t hash = static_cast<size_t>(tensor.scalar_type());
  if (tensor.is_nested()) return hash;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    hash = c10::hash_combine(hash, tensor.size(axis));
    if (with_strides && tensor.layout() == c10::kStrided && tensor.size(axis) > 1)
      hash = c10::hash_combine(hash, tensor.stride(axis));
  }
  return hash;
}

// The switches of the process that decide which kernel an op takes. A follower would meet a change too early.
auto switches() {
  const at::Context& context = at::globalContext();
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 9
  const auto tf32 = std::make_pair(context.allowTF32CuBLAS(), context.allowTF32CuDNN());
#elif TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 9
  const auto tf32 = std::make_pair(context.float32Precision("cuda", "matmul"), context.float32Precision("cuda", "conv"));
#else
  const auto tf32 = std::make_pair(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL),
                                   context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV));
#endif
  return std::make_tuple(tf32, context.allowFP16ReductionCuBLAS(), context.allowBF16ReductionCuBLAS(),
                         context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP(),
                         context.userEnabledMathSDP(), context.userEnabledCuDNNSDP(), context.userEnabledCuDNN(),
                         context.benchmarkCuDNN(), context.deterministicAlgorithms(),
                         c10::get_default_dtype_as_scalartype());
}

bool is_tensor_list(const c10::IValue& value) { return value.isTensorList() || value.isOptionalTensorList(); }

bool is_plain(const c10::IValue& value) {
  return value.isNone() || value.isScalar() || value.isString() || value.isDevice() || value.isIntList() ||
         value.isDoubleList() || value.isBoolList() || (value.isTensor() && !value.toTensor().defined()) ||
         (value.isList() && std::all_of(value.toListRef().begin(), value.toListRef().end(), is_plain));
}

bool concerns_gpu(const c10::IValue& value) {
  if (is_tensor_list(value)) return std::any_of(value.toListRef().begin(), value.toListRef().end(), concerns_gpu);
  return value.isDevice() ? value.toDevice().is_cuda() : value.isTensor() && value.toTensor().is_cuda();
}

template <class F>
void each_result(c10::ArrayRef<c10::IValue> values, F&& f) {
  for (const c10::IValue& value : values) {
    if (is_tensor_list(value)) each_result(value.toListRef(), f);
    else if (!value.isNone() && (!value.isTensor() || value.toTensor().defined())) f(value);
  }
}

class Writer;
thread_local std::unique_ptr<Writer> writer;

// Hangs on a result of the first lane, and dies with it.
struct Tag : dpfast::Held {
  Tag(int64_t tape, int slot) : tape(tape), slot(slot) {}
  ~Tag() override;

  const int64_t tape;
  const int slot;
  bool is_blank = false;  // no op has written it
};

// The first lane's side. The tape must keep none of its tensors alive.
class Writer {
 public:
  // Where `attached` has another tensor than `given`, the ops get that one.
  Writer(int64_t number, std::shared_ptr<Tape> tape, const Tensors& given, Tensors attached)
      : number(number), attached(std::move(attached)), originals(given.begin(), given.begin() + this->attached.size()),
        tape_(std::move(tape)), is_used_(given.size()), slots_(given.size()) {
    for (const Tensors* tensors : {&given, &this->attached})
      for (size_t slot = 0; slot < tensors->size(); ++slot)
        given_.try_emplace((*tensors)[slot].unsafeGetTensorImpl(), slot, (*tensors)[slot].getIntrusivePtr());
  }

  // Replaces each weight in `value` by its entry in `weights`.
  void substitute(c10::IValue& value, const Tensors& weights) const {
    if (weights.empty()) return;
    if (is_tensor_list(value)) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); ++i) {
        c10::IValue member = list.get(i);
        substitute(member, weights), list.set(i, std::move(member));
      }
      value = std::move(list);
    } else if (value.isTensor()) {
      const auto found = given_.find(value.unsafeToTensorImpl());
      if (found != given_.end() && static_cast<size_t>(found->second.first) < weights.size()) value = weights[found->second.first];
    }
  }

  std::unique_ptr<Call> before(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    if (!fault.empty() || std::none_of(arguments.begin(), arguments.end(), concerns_gpu)) return nullptr;
    auto call = std::make_unique<Call>();
    call->op = op;
    call->keys.excluded_ = call->keys.excluded_.remove(kKey);
    call->keys.included_ = call->keys.included_.remove(kKey);
    if (switches() != switches_) fail("forward changes one of torch's switches");
    if (!included_.isSupersetOf(call->keys.included_)) fail("forward enters a mode or a transform");
    const auto& schema = op.schema();
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      call->arguments.push_back(noted(*call, arguments[i], i, kWhole, alias && alias->isWrite()));
    }
    // An op that gives a number waits for the GPU, so the followers should not wait too.
    if (schema.returns().size() == 1 && schema.returns()[0].type()->kind() != c10::TypeKind::TensorType &&
        schema.returns()[0].type()->kind() != c10::TypeKind::ListType)
      tape_->announce();
    return call;
  }

  void after(std::unique_ptr<Call> call, c10::ArrayRef<c10::IValue> results) {
    const std::string& name = call->op->schema().name();
    each_result(results, [&](const c10::IValue& value) {
      if (!value.isTensor()) return is_plain(value) ? call->read.push_back(value) : fail("an op gives an object");
      const at::Tensor& tensor = value.toTensor();
      if (tensor.device() != tape_->home) return fail("forward moves a tensor off its GPU");
      int slot = slot_of(tensor);
      if (slot < 0) {
        auto tag = c10::make_intrusive<Tag>(number, slot = slots_++);
        tag->is_blank = name.find("empty") != std::string::npos && tensor.numel();
        tensor.unsafeGetTensorImpl()->set_backend_meta(std::move(tag));
      }
      call->results.push_back({slot, form_of(tensor, false)});
    });
    // A path is the set of its steps from op to op, so a loop is one path however often it turns.
    const size_t op = reinterpret_cast<size_t>(&name), step = c10::hash_combine(std::exchange(last_op_, op), op);
    if (steps_.insert(step).second) tape_->path ^= c10::twang_mix64(step);
    append(std::move(call));
  }

  void finish(const Tensors& outputs) {
    auto call = std::make_unique<Call>();
    for (const at::Tensor& output : outputs) noted(*call, output, 0, kWhole, false);
    append(std::move(call));
    tape_->announce();
  }

  void fail(const char* reason) {
    if (fault.empty()) fault = reason;
    tape_->close();
  }

  const int64_t number;
  const Tensors attached, originals;
  std::string fault;
  c10::SmallVector<int, 4> dead;

 private:
  void append(std::unique_ptr<Call> call) {
    call->dead.swap(dead);
    if (fault.empty()) tape_->append(std::move(call));
  }

  Tag* tag_of(const at::Tensor& tensor) const {
    auto* tag = dynamic_cast<Tag*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
    return tag && tag->tape == number ? tag : nullptr;
  }

  // The given tensors get no tag, since other threads may be using them too.
  int slot_of(const at::Tensor& tensor) const {
    if (const Tag* tag = tag_of(tensor)) return tag->slot;
    const auto found = given_.find(tensor.unsafeGetTensorImpl());
    return found == given_.end() ? -1 : found->second.first;
  }

  // What the tape holds in place of `value`.
  c10::IValue noted(Call& call, const c10::IValue& value, int argument, int member, bool is_written) {
    if (is_tensor_list(value)) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); ++i) list.set(i, noted(call, list.get(i), argument, i, is_written));
      return list;
    }
    if (is_plain(value)) return value;
    if (!value.isTensor()) return fail("an op takes a generator, a stream or an object"), c10::IValue();
    const at::Tensor& tensor = value.toTensor();
    if (tensor.is_cpu()) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return value;
      if (!is_written && !tensor.requires_grad() && tensor.layout() == c10::kStrided && tensor.nbytes() <= kMostHostBytes)
        return tensor.clone();  // Python may write to it before a follower gets there
      return fail("forward computes with a tensor on the CPU"), at::Tensor();
    }
    const int slot = slot_of(tensor);
    if (slot < 0) return fail("forward uses a tensor that is no weight, argument or result of an op"), at::Tensor();
    if (Tag* tag = tag_of(tensor); tag && std::exchange(tag->is_blank, false) && !is_written)
      fail("forward reads memory that no op has written");
    if (static_cast<size_t>(slot) < is_used_.size() && !is_used_[slot]) {
      is_used_[slot] = true;
      call.first_uses.push_back({slot, form_of(tensor, true)});
    }
    call.operands.push_back({argument, member, slot, tensor.requires_grad()});
    return at::Tensor();
  }

  const std::shared_ptr<Tape> tape_;
  const decltype(switches()) switches_ = switches();
  const c10::DispatchKeySet included_ =
      c10::impl::tls_local_dispatch_key_set().included_.add(c10::DispatchKey::ADInplaceOrView);
  // The weak reference keeps another tensor from taking the address.
  std::unordered_map<c10::TensorImpl*, std::pair<int, c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>>> given_;
  std::vector<bool> is_used_;
  int slots_;
  size_t last_op_ = 0;
  std::unordered_set<size_t> steps_;
};

Tag::~Tag() {
  if (writer && writer->number == tape) writer->dead.push_back(slot);
}

void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard outermost_only(kKey);
  const size_t count = op.schema().arguments().size(), first = stack->size() - count;
  std::unique_ptr<Call> call = writer ? writer->before(op, torch::jit::last(*stack, count)) : nullptr;
  for (size_t i = first; writer && i < first + count; ++i) writer->substitute((*stack)[i], writer->attached);
  try {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  } catch (...) {
    if (call && writer) writer->fail("forward catches an op's error");
    throw;
  }
  // `weight.contiguous() is weight` must hold as on one device.
  for (size_t i = first; writer && i < stack->size(); ++i) writer->substitute((*stack)[i], writer->originals);
  if (call && writer) writer->after(std::move(call), torch::jit::last(*stack, stack->size() - first));
}

// One lane's side.
class Follower {
 public:
  Follower(Tensors given, Ints arrivals, Ints events, c10::Device device)
      : slots_(std::move(given)), arrivals_(std::move(arrivals)), events_(std::move(events)), device_(device) {}

  // Copies the tensors that forward writes in place, with one kernel for each dtype.
  void save(const Ints& written) {
    std::unordered_map<at::ScalarType, Tensors> groups;
    for (const int64_t slot : written) await(slot), groups[slots_[slot].scalar_type()].push_back(slots_[slot].variable_data());
    for (auto& [_, tensors] : groups) {
      Tensors flat;
      for (const at::Tensor& tensor : tensors) flat.push_back(tensor.dim() == 1 ? tensor : tensor.reshape(-1));
      saved_.emplace_back(std::move(tensors), at::cat(flat));
    }
  }

  void restore() {
    for (auto& [tensors, flat] : saved_) {
      c10::InferenceMode like_the_tensors(tensors[0].is_inference());
      int64_t start = 0;
      for (at::Tensor& tensor : tensors) tensor.copy_(flat.narrow(0, start, tensor.numel()).view(tensor.sizes())), start += tensor.numel();
    }
  }

  Ending follow(Tape& tape, Tensors& outputs) {
    for (const Call* call = tape.after(tape.head); call; call = tape.after(*call)) {
      if (!prepare(*call) || (call->op && !run(*call, tape.home))) return kDiffers;
      if (call->op) continue;
      for (const Operand& output : call->operands) outputs.push_back(slots_[output.slot]);
      return std::find(tape.trusted.begin(), tape.trusted.end(), tape.path) == tape.trusted.end() ? kUntried : kTrusted;
    }
    return kUnfinished;
  }

 private:
  // The lane's stream waits until this weight has arrived. Each event implies those before it.
  void await(size_t slot) {
    if (slot >= arrivals_.size() || arrivals_[slot] <= passed_) return;
    passed_ = arrivals_[slot];
    const auto* cuda = c10::impl::getDeviceGuardImpl(device_.type());
    cuda->block(reinterpret_cast<void*>(events_[passed_]), cuda->getStream(device_));
  }

  bool prepare(const Call& call) {
    for (const int slot : call.dead) slots_[slot].reset();
    for (const auto& [slot, form] : call.first_uses) {
      if (form_of(slots_[slot], true) != form) return false;
      await(slot);
    }
    // A flag that differs was set outside any op, as by an autograd Function.
    const auto agrees = [&](const Operand& own) { return slots_[own.slot].requires_grad() == own.requires_grad; };
    return !call.grad || std::all_of(call.operands.begin(), call.operands.end(), agrees);
  }

  bool run(const Call& call, c10::Device home) {
    stack_.assign(call.arguments.begin(), call.arguments.end());
    for (c10::IValue& value : stack_) {
      if (value.isDevice() && value.toDevice() == home) value = device_;
      else if (is_tensor_list(value)) value = value.toList().copy();
    }
    for (const Operand& operand : call.operands) {
      if (operand.member == kWhole) stack_[operand.argument] = slots_[operand.slot];
      else stack_[operand.argument].toList().set(operand.member, slots_[operand.slot]);
    }
    {
      std::optional<c10::InferenceMode> inference;
      if (call.inference != c10::InferenceMode::is_enabled()) inference.emplace(call.inference);
      c10::impl::ForceDispatchKeyGuard keys(call.keys);
      c10::AutoGradMode grad(call.grad);
      at::autocast::set_autocast_dtype(at::kCUDA, call.autocast_dtype);
      call.op->callBoxed(stack_);
    }
    size_t results = 0, reads = 0;
    bool agrees = true;
    each_result(stack_, [&](const c10::IValue& value) {
      if (!value.isTensor()) {
        agrees &= reads < call.read.size() && value == call.read[reads++];
      } else if ((agrees &= results < call.results.size())) {
        const auto& [slot, form] = call.results[results++];
        slots_.resize(std::max<size_t>(slots_.size(), slot + 1));
        agrees &= form_of(slots_[slot] = value.toTensor(), false) == form;
      }
    });
    stack_.clear();
    return agrees && results == call.results.size();
  }

  Tensors slots_;
  const Ints arrivals_, events_;
  const c10::Device device_;
  int64_t passed_ = -1;
  std::vector<std::pair<Tensors, at::Tensor>> saved_;
  torch::jit::Stack stack_;
};

// Python names a tape by a number. A lane that comes after it was closed finds none.
std::mutex registering;
auto& tapes = *new std::unordered_map<int64_t, std::shared_ptr<Tape>>;

std::shared_ptr<Tape> tape_of(int64_t number) {
  std::lock_guard lock(registering);
  const auto found = tapes.find(number);
  return found == tapes.end() ? nullptr : found->second;
}

void open_tape(int64_t number, Ints written, Ints trusted, Tensors inboxes, Tensors tokens) {
  const auto tape = std::make_shared<Tape>();
  tape->written = std::move(written), tape->trusted = std::move(trusted);
  tape->inboxes = std::move(inboxes), tape->tokens = std::move(tokens);
  std::lock_guard lock(registering);
  tapes[number] = tape;
}

// With `packed` or `aliases`, the weights are the user's own. With the former, they are attached here.
void lead(int64_t number, Tensors weights, Tensors inputs, c10::Device home, Ints packed, Tensors aliases) {
  const std::shared_ptr<Tape> tape = tape_of(number);
  TORCH_CHECK(tape && !writer, "dpfast: a thread leads one open tape at a time.");
  tape->home = home;
  Tensors attached = packed.empty() ? std::move(aliases) : dpfast::attach(weights, true, tape->inboxes, tape->tokens, packed);
  weights.insert(weights.end(), inputs.begin(), inputs.end());
  writer = std::make_unique<Writer>(number, tape, weights, std::move(attached));
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

void stop_writing(int64_t number) {
  if (!writer || writer->number != number) return;
  c10::impl::tls_set_dispatch_key_included(kKey, false);
  writer.reset();
}

// Returns the tape's path, and why it cannot be followed, if so.
std::tuple<int64_t, std::string> finish(int64_t number, Tensors outputs) {
  TORCH_CHECK(writer && writer->number == number, "dpfast: this thread does not lead that tape.");
  writer->finish(outputs);
  std::string fault = writer->fault;
  stop_writing(number);
  return {tape_of(number)->path, std::move(fault)};
}

// On the leader's thread, at any point. Followers that have not seen the end of the tape give up.
void close_tape(int64_t number) {
  stop_writing(number);
  if (const std::shared_ptr<Tape> tape = tape_of(number)) tape->close();
}

void drop(int64_t number) {
  close_tape(number);
  const std::shared_ptr<Tape> last_use = tape_of(number);
  std::lock_guard lock(registering);
  tapes.erase(number);
}

// It needs nothing of its thread: each call brings its modes. Unless the path is trusted, it leaves no trace.
std::tuple<int64_t, Tensors> follow(int64_t number, Tensors weights, Tensors inputs, c10::Device device, int64_t stream,
                                    Ints arrivals, Ints events, Ints packed) {
  const std::shared_ptr<Tape> tape = tape_of(number);
  if (!tape) return {kUnfinished, {}};
  const c10::StreamGuard on_stream(c10::Stream::unpack3(stream, device.index(), device.type()));
  weights = dpfast::attach(std::move(weights), false, tape->inboxes, tape->tokens, packed);
  for (at::Tensor& weight : weights)  // a graph that saves one must show in the count of its storage
    if (!weight.requires_grad()) weight = weight.variable_data();
  weights.insert(weights.end(), inputs.begin(), inputs.end());
  Follower follower(std::move(weights), std::move(arrivals), std::move(events), device);
  follower.save(tape->written);
  // A twin over the same state. A change to the default generator itself makes cuDNN's RNNs rebuild their dropout state.
  at::Generator generator = at::globalContext().defaultGenerator(device).graphsafe_get_state();
  const uint64_t offset = generator.get_offset();
  const at::ScalarType autocast_dtype = at::autocast::get_autocast_dtype(at::kCUDA);
  const bool caches_casts = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);  // nothing on this thread would empty it
  Tensors outputs;
  Ending ending = kDiffers;
  try {
    ending = follower.follow(*tape, outputs);
  } catch (const std::exception&) {  // the lane's Python will meet the error again, with the user's line
  }
  at::autocast::set_autocast_dtype(at::kCUDA, autocast_dtype);
  at::autocast::set_autocast_cache_enabled(caches_casts);
  if (ending != kTrusted) follower.restore(), generator.set_offset(offset);
  return {ending, std::move(outputs)};
}

}  // namespace

TORCH_LIBRARY(dpfast_tape, library) {
  library.def("open", &open_tape).def("lead", &lead).def("finish", &finish).def("close", &close_tape).def("drop", &drop);
  library.def("follow", &follow);
  library.def("group", &dpfast::new_group).def("inboxes", &dpfast::new_inboxes).def("collect", &dpfast::collect);
  library.def("attach", [](Tensors weights, bool are_users, Tensors inboxes, Tensors tokens, Ints events) {
    return dpfast::attach(std::move(weights), are_users, inboxes, tokens, events);
  });
  for (const char* name : {"finish", "close", "drop"}) library.impl(name, kKey, torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&record>());
}
