#pragma once

namespace lockstep {

#ifdef __x86_64__
template <class Work>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(const Work& work) {
  return work();
}

template <class Work>
[[gnu::target("avx512f,fma"), gnu::flatten]] auto with_avx512(const Work& work) {
  return work();
}
#endif

/// Runs `work`, compiled for the widest vector unit that this processor has.
template <class Work>
auto vectorised(const Work& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return with_avx512(work);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return with_avx2(work);
#endif
  return work();
}

}  // namespace lockstep
