# All three engines on one GPU of 24 GB. Speech and the voices load first, and vLLM gets the rest. See docs/gpus.md.
http_options:
  host: 127.0.0.1
  port: 8000

controller_options:
  runtime_env:
    env_vars: &processes
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: parley.processes.prepare  # see docs/configuration.md
      RAY_worker_niceness: "0"  # or any other busy process on the machine comes before the engines

applications:
  - name: parley
    import_path: parley.serve:build
    runtime_env:
      env_vars: *processes
    args:
      workers:
        device: gpu
      models:
        llm:
          task: generate
          source: Qwen/Qwen3-4B
          engine: vllm
          aliases: [ensemble, tensorrt_llm_bls]
          exclude_input_in_output: true
          context_length: 16384
        asr:
          task: transcribe
          source: nvidia/parakeet-tdt-0.6b-v3
          aliases: [kaldi_online, nova-3, nova-3-general, whisper-1, gpt-4o-transcribe-diarize]
        tts:
          task: speak
          source: onnx-community/Kokoro-82M-v1.0-ONNX  # Apache-2.0, with its voices
          voices: [af_heart, bm_george]
          voice_aliases: {onyx: bm_george, fable: bm_george}
          aliases: [tts-1, tts-1-hd, gpt-4o-mini-tts]
