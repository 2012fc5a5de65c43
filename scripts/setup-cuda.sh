# nvcc and CUDA's headers, from NVIDIA's own wheels. Sourced by setup.sh.

# The first release of CUDA 13, whose kernels every driver for 13 loads. Outside .venv, where
# PyTorch has its own release of some. NCCL and its header come with PyTorch.
cuda_wheels=(nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88
    nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85)
cuda_folder=$tools/cuda-${cuda_wheels[0]#*==}

# Every build then has the kernels, and nvcc runs once for all of them.
[[ -x ${CUDA_HOME:-}/bin/nvcc ]] || CUDA_HOME=$cuda_folder/nvidia/cu13
export CUDA_HOME DDP_FATBIN_CACHE=$PWD/build/fatbins

need_nvcc() {
    [[ $CUDA_HOME != "$cuda_folder"/* || -e $cuda_folder/complete ]] && return
    need_venv
    install_wheels --no-deps --upgrade --target "$cuda_folder" "${cuda_wheels[@]}"
    touch "$cuda_folder/complete"
}

need_nccl() { need_extras torch; }
