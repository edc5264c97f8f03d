extern "C" __global__ void __launch_bounds__(1024) softmax(const Params p) {
    const Row row(p);
    if (!row.exists()) return;

    const V peak = row.fold(-infinity(), Most(), [](V x) { return x; });
    const V total = row.fold(0, Add(), [&](V x) { return op_exp(x - peak); });
    const V log_total = op_log(total);
    row.map([&](V x) { return LOG ? x - peak - log_total : op_exp(x - peak) / total; });
}
