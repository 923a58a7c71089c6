# A recogniser that streams, alone on a GPU. It has never run on one, nor with these weights. See docs/speech.md.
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
        asr:
          task: transcribe
          source: nvidia/nemotron-speech-streaming-en-0.6b
          chunk_ms: 560
          slots: 1024  # callers who speak at once: 9 GB
          aliases: [kaldi_online, nova-3, nova-3-general, whisper-1, gpt-4o-transcribe-diarize]
