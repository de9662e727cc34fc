copies: 0
sounds_dir: null
